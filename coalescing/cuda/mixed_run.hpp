// What a team of threads does with a Reduce whose sources differ in type. It gives the bits that
// warp_run.hpp would for the widened sources, with fewer loads in flight, as such calls are rare.
#pragma once

#include "coalescing/cuda/warp_run.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

// `count` contiguous scalars of a step, from its scalar `first` on.
struct MixedRun {
  FSDP_HOST_DEVICE MixedRun(const Step& step, const BlockState& state, uint64_t first,
                            uint64_t count)
      : step(step),
        state(state),
        first(first),
        stridedFirst(step.stridedIndex(first)),
        count(count),
        to(addressOf(step.to)),
        toType(step.to.type) {}

  // Does the step's scalars [begin, end).
  FSDP_INNER_LOOP static void reduce(const Step& step, const BlockState& state,
                                     const Arithmetic arithmetic, uint64_t begin, uint64_t end,
                                     Team team) {
    if (step.to.type == Scalar::F64 || hasShortRuns(step)) {
      for (uint64_t index = begin + team.lane; index < end; index += team.width) {
        const MixedRun run(step, state, index, 1);
        if (run.toType == Scalar::F64) {
          reduceScalar<double>(run, arithmetic, 0);
        } else {
          reduceScalar<float>(run, arithmetic, 0);
        }
      }
      return;
    }
    for (uint64_t index = begin; index < end;) {
      const uint64_t contiguous = step.contiguousFrom(index);
      const MixedRun run(step, state, index, contiguous < end - index ? contiguous : end - index);
      run.reduceToFloats(arithmetic, team);
      index += run.count;
    }
  }

  FSDP_HOST_DEVICE void reduceToFloats(const Arithmetic& arithmetic, Team team) const {
    const VectorPart part(*this, arithmetic.sources, kOctet);
    for (uint64_t unit = team.lane; unit < part.units; unit += team.width) {
      const uint64_t index = part.head + unit * kOctet;
      float sums[kOctet] = {};
      for (int rank = 0; rank < arithmetic.sources; ++rank) {
        const std::byte* from = source(rank);
        float values[kOctet];
        withSmallFloat(typeOf(rank), [&](auto stored) {
          Incoming<kOctetVectors<decltype(stored)>, /*Aligned=*/false> incoming{};  // see Incoming
          incoming.load(from + index * sizeof stored);
          widenOctet<decltype(stored)>(incoming, values);
        });
        addOctet(arithmetic, rank, values, sums);
      }
      finishOctet<float>(to + index * sizeof(float), arithmetic, sums);
    }
    part.forEachOtherScalar(count, team,
                            [&](uint64_t index) { reduceScalar<float>(*this, arithmetic, index); });
  }

  FSDP_HOST_DEVICE Scalar typeOf(int rank) const { return state.inputTypes[rank].of(step.segment); }
  FSDP_HOST_DEVICE const std::byte* source(int rank) const {
    return addressOf(step.source(rank, typeOf(rank)));
  }
  FSDP_HOST_DEVICE std::byte* addressOf(const Place& place) const {
    return state.basesOf(place)[place.rank] + place.offset +
           (place.strided ? stridedFirst : first) * sizeOf(place.type);
  }

  const Step& step;
  const BlockState& state;
  uint64_t first;
  uint64_t stridedFirst;
  uint64_t count;
  std::byte* to;
  Scalar toType;
};

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
