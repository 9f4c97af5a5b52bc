// The instructions of a schedule: plain data that the host, a kernel and copy engines all run.
// A step names memory by role, so one schedule serves every call of the same shape.
#pragma once

#include "coalescing/element.hpp"

namespace fsdp {

constexpr int kMaxRanks = 64;
// A longer list runs as several batches, so that a header and a kernel's arguments have a bound.
constexpr int kMaxBatchSegments = 64;
constexpr int kMaxBatchBuffers = 128;

enum class StepKind : uint8_t {
  Copy,    // `count` scalars from `from` to `to`, cast if their types differ
  Reduce,  // the same from one source per rank
  Signal,  // set this rank's `flag` to `value`, after all earlier steps of its lane
  Wait,    // until every peer's `flag` is at least `value`
};

// Both start each batch at zero.
enum class Flag : uint8_t {
  Ready,  // what I give you is there
  Done,   // I have finished with what you gave me
};

// Steps run in order. Two lanes may also run side by side: they meet only through peers' flags.
enum class Lane : uint8_t { Receive, Send };

constexpr uint32_t kStaging = 0xffffffffU;

// The `fullType` of each of a batch's mixed segments on one rank, which its header tells the peers.
// Other segments read as F32 on every rank.
struct InputTypes {
  static constexpr int kBits = 2;
  static constexpr int kPerWord = 64 / kBits;
  static constexpr int kWords = kMaxBatchSegments / kPerWord;
  static_assert(static_cast<int>(Scalar::F64) < 1 << kBits);

  FSDP_HOST_DEVICE Scalar of(int segment) const {
    return static_cast<Scalar>((words[segment / kPerWord] >> shiftOf(segment)) % (1U << kBits));
  }
  // Once for each segment.
  void set(int segment, Scalar type) {
    words[segment / kPerWord] |= static_cast<uint64_t>(type) << shiftOf(segment);
  }
  FSDP_HOST_DEVICE static int shiftOf(int segment) { return segment % kPerWord * kBits; }

  uint64_t words[kWords];  // NOLINT(modernize-avoid-c-arrays): read by device code
};

FSDP_HOST_DEVICE bool typesDiffer(const InputTypes* byRank, int ranks, int segment) {
  for (int rank = 1; rank < ranks; ++rank) {
    if (byRank[rank].of(segment) != byRank[0].of(segment)) return true;
  }
  return false;
}

struct Place {
  uint64_t offset;  // bytes
  uint32_t buffer;  // among the batch's buffers, or kStaging
  uint16_t rank;
  Scalar type;
  bool strided;  // follows the step's runs; otherwise contiguous from `offset`
};

struct Step {
  StepKind kind;
  Flag flag;
  Lane lane;
  uint8_t segment;  // among the batch's
  uint32_t value;

  uint64_t count;
  // A strided place has runs of `run` scalars, `stride` apart; the step begins at scalar `first`.
  // `run` is zero if no place is strided.
  uint64_t first;
  uint64_t run;
  uint64_t stride;

  Place to;
  Place from;
  // A Reduce's other sources: in cells `cellBytes` apart from here, or, if that is zero, at this
  // place on each peer. It has this rank's type, as if all ranks had the same.
  Place peers;
  uint64_t cellBytes;

  FSDP_HOST_DEVICE bool moves() const { return kind <= StepKind::Reduce; }

  FSDP_HOST_DEVICE Place source(int rank) const {
    if (kind == StepKind::Copy || rank == from.rank) return from;
    Place place = peers;
    if (cellBytes == 0) place.rank = static_cast<uint16_t>(rank);
    place.offset += rank * cellBytes;
    return place;
  }

  // A Reduce's source on a rank whose input has `type`. A piece's place in a cell suits any type.
  FSDP_HOST_DEVICE Place source(int rank, Scalar type) const {
    Place place = source(rank);
    if (place.buffer != kStaging) place.offset = place.offset / sizeOf(place.type) * sizeOf(type);
    place.type = type;
    return place;
  }

  // How far the step's scalar `index` is from a strided place's offset, in scalars.
  FSDP_HOST_DEVICE uint64_t stridedIndex(uint64_t index) const {
    return run == 0 ? index : (first + index) / run * stride + (first + index) % run;
  }

  // How many scalars from `index` on are contiguous in every place.
  FSDP_HOST_DEVICE uint64_t contiguousFrom(uint64_t index) const {
    const uint64_t inRun = run == 0 ? count : run - (first + index) % run;
    return inRun < count - index ? inRun : count - index;
  }
};

// A peer's buffer that a schedule reads, and how far into it.
struct PeerRead {
  FSDP_HOST_DEVICE uint64_t bytesGiven(const InputTypes& ours, const InputTypes& theirs) const {
    return bytes * sizeOf(theirs.of(segment)) / sizeOf(ours.of(segment));
  }

  uint64_t bytes;  // if the peer's type is ours
  uint32_t buffer;
  uint16_t rank;
  uint16_t segment;
};

}  // namespace fsdp
