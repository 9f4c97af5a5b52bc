// Where a step reads and writes: for any one scalar, and as a table for a warp's contiguous run.
#pragma once

#include "coalescing/cuda/vectors.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

// The logarithm of sizeOf(), by a table that the compiler folds into one constant.
FSDP_HOST_DEVICE uint32_t sizeShift(Scalar type) {
  uint32_t table = 0;
  FSDP_UNROLL
  for (uint32_t each = 0; each <= static_cast<uint32_t>(Scalar::Bool); ++each) {
    const auto bytes = static_cast<uint32_t>(sizeOf(static_cast<Scalar>(each)));
    table |= (bytes == 8 ? 3 : bytes / 2) << 2 * each;
  }
  return table >> 2 * static_cast<uint32_t>(type) & 3;
}

// A step's operands, from its scalar `index` on.
class Operands {
 public:
  // `mixed`: the ranks' inputs differ in type.
  FSDP_HOST_DEVICE Operands(const Step& step, const BlockState& state, bool mixed, uint64_t index)
      : step_(step),
        state_(state),
        mixed_(mixed),
        index_(index),
        stridedIndex_(step.stridedIndex(index)) {}

  FSDP_HOST_DEVICE std::byte* to() const { return addressOf(step_.to); }
  FSDP_HOST_DEVICE Scalar typeOf(int rank) const {
    return mixed_ ? state_.inputTypes[rank].of(step_.segment) : step_.from.type;
  }
  FSDP_HOST_DEVICE const std::byte* source(int rank) const {
    // Step::source(rank, type), without its division.
    Place place = step_.source(rank);
    const Scalar type = typeOf(rank);
    if (place.buffer != kStaging)
      place.offset = place.offset >> sizeShift(place.type) << sizeShift(type);
    place.type = type;
    return addressOf(place);
  }

 private:
  FSDP_HOST_DEVICE std::byte* addressOf(const Place& place) const {
    return state_.basesOf(place)[place.rank] + place.offset +
           ((place.strided ? stridedIndex_ : index_) << sizeShift(place.type));
  }

  const Step& step_;
  const BlockState& state_;
  bool mixed_;
  uint64_t index_;
  uint64_t stridedIndex_;
};

// All that the vector loops know of a run. Each warp has one in shared memory, which leaves the
// registers to data, and makes a source's address one load, be it the own rank's or a peer's.
struct RunTable {
  // The calling warp's.
  FSDP_HOST_DEVICE static RunTable& get() {
#ifdef __CUDA_ARCH__
    __shared__ RunTable tables[kMostWarps];
    return tables[threadIdx.x / kWarpThreads];
#else
    thread_local RunTable table;
    return table;
#endif
  }

  // The way to write it. All of a warp's lanes call this together, and may then read what
  // `work(rank)` wrote for each of `ranks`. True if that returned true for all.
  template <class Work>
  FSDP_HOST_DEVICE static bool writeByRank(int ranks, Work work) {
#ifdef __CUDA_ARCH__
    const int lane = threadIdx.x % kWarpThreads;
    __syncwarp();
    const bool result = lane >= ranks || work(lane);
    __syncwarp();
    return __all_sync(~0U, result);
#else
    // Here lanes run one after another, so each does it all.
    bool result = true;
    for (int rank = 0; rank < ranks; ++rank) result &= work(rank);
    return result;
#endif
  }

  static constexpr int kMostWarps = 16;

  // Where the vectors begin, which is where the destination is aligned.
  const std::byte* sources[kMaxDeviceRanks];
  std::byte* to;
  float factors[kMaxDeviceRanks];  // one, but for PremulSum
  float scale;
  int divisor;
  int sourceCount;
  int vectors;
  uint32_t head;  // scalars before the first vector
  Scalar sourceTypes[kMaxDeviceRanks];
  Scalar toType;
  Reduction reduction;
  bool accumulate;
  bool aligned;  // all the sources too
};

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
