// Shares copy and reduce steps among a kernel's warps. Small steps go to different warps, so a list
// of many tensors runs as wide as one large tensor.
#pragma once

#include "coalescing/cuda/reduce_run.hpp"

namespace fsdp {

class WarpSteps {
 public:
  FSDP_HOST_DEVICE WarpSteps(const KernelArguments& arguments, const BlockState& state, Team grid)
      : arguments_(arguments), state_(state), grid_(grid) {}

  FSDP_HOST_DEVICE void run(const Step& step) {
    const bool copies = step.kind == StepKind::Copy && step.to.type == step.from.type;
    const uint64_t bytes = step.count * sizeOf(step.from.type);
    const uint64_t tiles = copies ? (bytes - 1) / kCopyTileBytes + 1 : (bytes - 1) / kTileBytes + 1;
    const auto warps = static_cast<uint32_t>(atMost(tiles, static_cast<int>(grid_.warps)));
    if (grid_.warp < warps) runShare(step, copies, {grid_.lane, grid_.warp, warps});
    // The next step begins with the first warp that this one left idle.
    const uint32_t busy = static_cast<uint32_t>(tiles) % grid_.warps;
    grid_.warp += grid_.warp < busy ? grid_.warps - busy : -busy;
  }

 private:
  // What a warp takes of one source at a time.
  static constexpr uint64_t kTileBytes = 1024;
  static constexpr uint64_t kCopyTileBytes =
      uint64_t{kVectorsInFlight} * kWarpThreads * kVectorBytes;
  // Runs shorter than this go a scalar to a thread, or most lanes would idle.
  static constexpr uint64_t kShortRun = 64;

  FSDP_HOST_DEVICE void runShare(const Step& step, bool copies, Team team) const {
    Arithmetic arithmetic;
    if (step.kind == StepKind::Reduce) {
      arithmetic = {arguments_.reduction, arguments_.accumulate, arguments_.size,
                    arguments_.scales[step.segment].read(), state_.factors};
    }
    const bool vectorised = copies || (isSmallFloat(step.from.type) && isSmallFloat(step.to.type));
    if (!vectorised || (step.run != 0 && step.run < kShortRun)) {
      for (uint64_t index = team.firstUnit<1>(); index < step.count; index += team.threads()) {
        moveScalar(runAt(step, index, 1), arithmetic, copies);
      }
      return;
    }
    uint64_t index = 0;
    uint64_t end = step.count;
    if (step.run != 0) {
      // One run is too short for a whole team, so each warp takes a stretch of runs by itself.
      const uint64_t share = ((step.count - 1) / team.warps / kTileBytes + 1) * kTileBytes;
      index = team.warp * share;
      if (index + share < end) end = index + share;
      team = {team.lane, 0, 1};
    }
    while (index < end) {
      const uint64_t contiguous = step.contiguousFrom(index);
      const Run run = runAt(step, index, contiguous < end - index ? contiguous : end - index);
      if (copies) {
        copyRun(run, team);
      } else {
        reduceRun(run, arithmetic, team);
      }
      index += run.count;
    }
  }

  FSDP_INNER_LOOP static void moveScalar(const Run run, const Arithmetic arithmetic, bool copies) {
    if (!copies) {
      withSumType(run.sourceType, run.toType,
                  [&](auto sum) { reduceScalar<decltype(sum)>(run, arithmetic); });
    } else if (run.to != run.own) {
      for (size_t byte = 0; byte < sizeOf(run.toType); ++byte) run.to[byte] = run.own[byte];
    }
  }

  FSDP_HOST_DEVICE Run runAt(const Step& step, uint64_t index, uint64_t count) const {
    const uint64_t stridedIndex = step.stridedIndex(index);
    const auto offsetOf = [&](const Place& place) {
      return place.offset + (place.strided ? stridedIndex : index) * sizeOf(place.type);
    };
    const auto basesOf = [&](const Place& place) -> std::byte* const* {
      return state_.addresses[place.buffer == kStaging ? kMaxBatchBuffers : place.buffer];
    };
    return {basesOf(step.to)[step.to.rank] + offsetOf(step.to),
            count,
            step.to.type,
            step.from.type,
            step.kind == StepKind::Reduce ? step.from.rank : 0,
            basesOf(step.from)[step.from.rank] + offsetOf(step.from),
            basesOf(step.peers) + (step.cellBytes != 0 ? step.peers.rank : 0),
            offsetOf(step.peers),
            step.cellBytes};
  }

  const KernelArguments& arguments_;
  const BlockState& state_;
  Team grid_;  // in which our place changes from step to step
};

}  // namespace fsdp
