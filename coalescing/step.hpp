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
  // place on each peer.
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
  uint64_t bytes;
  uint32_t buffer;
  uint32_t rank;
};

}  // namespace fsdp
