// One contiguous run of a step, and the warps that share it. Each thread works with its own place
// in the team, and no thread reads what another writes.
#pragma once

#include "coalescing/cuda/control.hpp"
#include "coalescing/cuda/vectors.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

// A thread keeps this many vectors in flight, which is half its registers. An SM then has 128 KiB
// on the way, so that a few SMs can cover a link's latency.
constexpr int kVectorsInFlight = 16;

struct Team {
  // Warps take tiles in turn. A thread's `Turns` units of a tile are a warp's width apart.
  template <int Turns>
  FSDP_HOST_DEVICE uint64_t firstUnit() const {
    return uint64_t{warp} * Turns * kWarpThreads + lane;
  }
  FSDP_HOST_DEVICE uint64_t threads() const { return uint64_t{warps} * kWarpThreads; }

  uint32_t lane;
  uint32_t warp;
  uint32_t warps;
};

struct Run {
  FSDP_HOST_DEVICE const std::byte* source(int index) const {
    if (index == ownIndex) return own;
    return peerBases[cellBytes != 0 ? 0 : index] + index * cellBytes + peerOffset;
  }

  std::byte* to;
  uint64_t count;
  Scalar toType;
  Scalar sourceType;
  // The sources, as a rule and not an array, which would not fit in registers.
  int ownIndex;
  const std::byte* own;
  std::byte* const* peerBases;
  uint64_t peerOffset;
  uint64_t cellBytes;
};

// The scalars of a run that come before the destination's first aligned vector.
FSDP_HOST_DEVICE uint64_t scalarsToAlign(const Run& run) {
  return (kVectorBytes - misalignment(run.to)) % kVectorBytes / sizeOf(run.toType);
}

// The part of a run that vectors do: `units` of `Unit` scalars from scalar `head` on. With
// unaligned sources it keeps a unit clear of each end, so that no load leaves the run.
template <uint64_t Unit, bool Aligned>
struct VectorPart {
  static constexpr uint64_t kMargin = Aligned ? 0 : Unit;

  FSDP_HOST_DEVICE explicit VectorPart(const Run& run)
      : head(scalarsToAlign(run) + kMargin),
        units(run.count > head + kMargin ? (run.count - head - kMargin) / Unit : 0) {}

  // The last warp takes them, as it has the fewest tiles.
  template <class Visit>
  FSDP_HOST_DEVICE void forEachOtherScalar(uint64_t count, Team team, Visit&& visit) const {
    if (team.warp + 1 != team.warps) return;
    for (uint64_t other = team.lane; other < count - units * Unit; other += kWarpThreads) {
      visit(other < head ? other : other + units * Unit);
    }
  }

  uint64_t head;
  uint64_t units;
};

template <bool Aligned>
FSDP_INNER_LOOP void copyBytes(const Run run, const Team team) {
  constexpr int kTurns = kVectorsInFlight / (Aligned ? 1 : 2);
  const VectorPart<kVectorBytes, Aligned> part(run);
  Incoming<1, Aligned> incoming[kTurns] = {};  // see Incoming
  for (uint64_t unit = team.firstUnit<kTurns>(); unit < part.units;
       unit += kTurns * team.threads()) {
    const std::byte* from = run.own + part.head + unit * kVectorBytes;
    auto* to = reinterpret_cast<Vector*>(run.to + part.head) + unit;
    const int left = atMost(part.units - unit, kTurns * kWarpThreads);
    FSDP_UNROLL
    for (int turn = 0, ahead = 0; turn < kTurns; ++turn, ahead += kWarpThreads) {
      if (ahead < left) incoming[turn].load(from, ahead);
    }
    FSDP_UNROLL
    for (int turn = 0, ahead = 0; turn < kTurns; ++turn, ahead += kWarpThreads) {
      if (ahead < left) to[ahead] = incoming[turn].get(0);
    }
  }
  part.forEachOtherScalar(run.count, team, [&](uint64_t index) { run.to[index] = run.own[index]; });
}

FSDP_HOST_DEVICE void copyRun(Run run, Team team) {
  if (run.to == run.own) return;
  run.count *= sizeOf(run.toType);
  run.toType = run.sourceType = Scalar::U8;
  if (misalignment(run.to) == misalignment(run.own)) {
    copyBytes<true>(run, team);
  } else {
    copyBytes<false>(run, team);
  }
}

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
