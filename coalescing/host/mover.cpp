#include "coalescing/host/mover.hpp"

#include <array>

#include "coalescing/host/reduce.hpp"

namespace fsdp {

void HostMover::run(const Step& step) const {
  const bool reduces = step.kind == StepKind::Reduce;
  Arithmetic arithmetic;
  if (reduces) {
    arithmetic = reduction;
    arithmetic.scale = scales[step.segment].read();
  }

  for (uint64_t index = 0; index < step.count;) {
    const uint64_t count = step.contiguousFrom(index);
    const uint64_t stridedIndex = step.stridedIndex(index);
    const auto address = [&](const Place& place) {
      std::byte* base = place.buffer == kStaging
                            ? staging[place.rank]
                            : buffers[place.rank * kMaxBatchBuffers + place.buffer];
      return base + place.offset + (place.strided ? stridedIndex : index) * sizeOf(place.type);
    };
    std::byte* to = address(step.to);
    if (reduces || step.to.type != step.from.type) {
      std::array<const std::byte*, kMaxRanks> sources;
      for (int source = 0; source < arithmetic.sources; ++source) {
        sources[source] = address(step.source(source));
      }
      reduceOnHost({to, step.to.type, sources.data(), step.from.type, count}, arithmetic);
    } else if (const std::byte* from = address(step.from); from != to) {
      std::memcpy(to, from, count * sizeOf(step.to.type));
    }
    index += count;
  }
}

}  // namespace fsdp
