// What a team of threads does with one contiguous run: copy it, or reduce it from every source in
// one pass. Each thread calls these with its own lane, and no thread reads what another writes.
#pragma once

#include "coalescing/cuda/control.hpp"
#include "coalescing/cuda/vectors.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

// A warp, or the whole grid.
struct Team {
  uint32_t lane;
  uint32_t width;
};

// Such a step goes a scalar to a thread, or most lanes would idle.
FSDP_HOST_DEVICE bool hasShortRuns(const Step& step) {
  constexpr uint64_t kShortRun = 64;
  return step.run != 0 && step.run < kShortRun;
}

struct WarpRun {
  FSDP_HOST_DEVICE const std::byte* source(int index) const {
    if (index == ownIndex) return own;
    return (cellBytes != 0 ? *peerBases + index * cellBytes : peerBases[index]) + peerOffset;
  }
  FSDP_HOST_DEVICE Scalar typeOf(int /*source*/) const { return sourceType; }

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

template <class Sum, class Run>
FSDP_HOST_DEVICE void reduceScalar(const Run& run, const Arithmetic& arithmetic, uint64_t index) {
  Sum sum = arithmetic.term(load<Sum>(run.typeOf(0), run.source(0), index), 0);
  for (int source = 1; source < arithmetic.sources; ++source) {
    const Sum value = load<Sum>(run.typeOf(source), run.source(source), index);
    sum = arithmetic.combine(sum, arithmetic.term(value, source));
  }
  sum = arithmetic.finish(sum);
  if (arithmetic.accumulate) sum = Arithmetic::add(sum, load<Sum>(run.toType, run.to, index));
  store(run.toType, run.to, index, sum);
}

// The part of a run that vectors do: `units` of `unit` scalars from scalar `head` on, where the
// destination is aligned. With unaligned sources it keeps a unit clear of each end, so that no load
// leaves the run.
struct VectorPart {
  template <class Run>
  FSDP_HOST_DEVICE VectorPart(const Run& run, int sources, uint64_t unit) : unit(unit) {
    head = (kVectorBytes - misalignment(run.to)) % kVectorBytes / sizeOf(run.toType);
    for (int source = 0; source < sources; ++source) {
      aligned &= misalignment(run.source(source) + head * sizeOf(run.typeOf(source))) == 0;
    }
    const uint64_t margin = aligned ? 0 : unit;
    head += margin;
    units = run.count > head + margin ? (run.count - head - margin) / unit : 0;
  }

  template <class Visit>
  FSDP_HOST_DEVICE void forEachOtherScalar(uint64_t count, Team team, Visit&& visit) const {
    for (uint64_t other = team.lane; other < count - units * unit; other += team.width) {
      visit(other < head ? other : other + units * unit);
    }
  }

  uint64_t unit;
  uint64_t head;
  uint64_t units;
  bool aligned = true;
};

template <bool Aligned>
FSDP_INNER_LOOP void copyVectors(std::byte* to, const std::byte* from, uint64_t count, Team team) {
  constexpr int kInFlight = 8;
  for (uint64_t first = team.lane; first < count; first += uint64_t{kInFlight} * team.width) {
    Incoming<1, Aligned> incoming[kInFlight] = {};  // see Incoming
    FSDP_UNROLL
    for (uint64_t turn = 0; turn < kInFlight; ++turn) {
      const uint64_t index = first + turn * team.width;
      if (index < count) incoming[turn].load(from + index * kVectorBytes);
    }
    FSDP_UNROLL
    for (uint64_t turn = 0; turn < kInFlight; ++turn) {
      const uint64_t index = first + turn * team.width;
      if (index < count) reinterpret_cast<Vector*>(to)[index] = incoming[turn].get(0);
    }
  }
}

FSDP_HOST_DEVICE void copyRun(WarpRun run, Team team) {
  if (run.to == run.own) return;
  run.count *= sizeOf(run.toType);
  run.toType = run.sourceType = Scalar::U8;
  const VectorPart part(run, 1, kVectorBytes);
  if (part.aligned) {
    copyVectors<true>(run.to + part.head, run.own + part.head, part.units, team);
  } else {
    copyVectors<false>(run.to + part.head, run.own + part.head, part.units, team);
  }
  part.forEachOtherScalar(run.count, team, [&](uint64_t index) { run.to[index] = run.own[index]; });
}

FSDP_HOST_DEVICE void addOctet(const Arithmetic& arithmetic, int source,
                               const float (&values)[kOctet], float (&sums)[kOctet]) {
  // The plain sum has a loop of its own, to keep the choice of reduction out of it.
  if (source > 0 && arithmetic.reduction <= Reduction::Avg) {
    FSDP_UNROLL
    for (int index = 0; index < kOctet; ++index) sums[index] += values[index];
    return;
  }
  FSDP_UNROLL
  for (int index = 0; index < kOctet; ++index) {
    const float term = arithmetic.term(values[index], source);
    sums[index] = source == 0 ? term : arithmetic.combine(sums[index], term);
  }
}

template <class To>
FSDP_HOST_DEVICE void finishOctet(std::byte* to, const Arithmetic& arithmetic,
                                  float (&sums)[kOctet]) {
  // Over a power of two, a product gives the bits of the quotient in a tenth of the time.
  const int divisor = arithmetic.reduction == Reduction::Avg ? arithmetic.sources : 1;
  if ((divisor & (divisor - 1)) == 0) {
    const float inverse = 1.0F / static_cast<float>(divisor);
    FSDP_UNROLL
    for (float& sum : sums) sum = sum * inverse * static_cast<float>(arithmetic.scale);
  } else {
    FSDP_UNROLL
    for (float& sum : sums) sum = arithmetic.finish(sum);
  }
  if (arithmetic.accumulate) {
    Incoming<kOctetVectors<To>, true> incoming;
    incoming.load(to);
    float old[kOctet];
    widenOctet<To>(incoming, old);
    FSDP_UNROLL
    for (int index = 0; index < kOctet; ++index) sums[index] += old[index];
  }
  storeOctet<To>(to, sums);
}

template <class From, bool Aligned>
class OctetReducer {
 public:
  FSDP_INNER_LOOP static void run(const WarpRun run, const Arithmetic arithmetic,
                                  const VectorPart part, Team team) {
    for (uint64_t unit = team.lane; unit < part.units; unit += uint64_t{kOctets} * team.width) {
      // Past the end a thread sums its first octet again, and does not store it.
      uint64_t indices[kOctets];
      FSDP_UNROLL
      for (uint64_t turn = 0; turn < kOctets; ++turn) {
        const uint64_t wanted = unit + turn * team.width;
        indices[turn] = part.head + (wanted < part.units ? wanted : unit) * kOctet;
      }
      float sums[kOctets][kOctet] = {};
      for (int first = 0; first < arithmetic.sources; first += kSources) {
        addSources(run, arithmetic, indices, first, sums);
      }
      FSDP_UNROLL
      for (int turn = 0; turn < kOctets; ++turn) {
        if (turn > 0 && indices[turn] == indices[0]) continue;
        withSmallFloat(run.toType, [&](auto to) {
          finishOctet<decltype(to)>(run.to + indices[turn] * sizeof(to), arithmetic, sums[turn]);
        });
      }
    }
  }

 private:
  // About eight vectors in flight per thread: by estimate, enough for a few SMs to fill a link.
  static constexpr int kSources = 4;
  static constexpr int kOctets = Aligned && sizeof(From) == 2 ? 2 : 1;

  FSDP_HOST_DEVICE static void addSources(const WarpRun& run, const Arithmetic& arithmetic,
                                          const uint64_t (&indices)[kOctets], int first,
                                          float (&sums)[kOctets][kOctet]) {
    Incoming<kOctetVectors<From>, Aligned> incoming[kSources][kOctets] = {};  // see Incoming
    FSDP_UNROLL
    for (int next = 0; next < kSources; ++next) {
      if (first + next >= arithmetic.sources) break;
      const std::byte* source = run.source(first + next);
      FSDP_UNROLL
      for (int turn = 0; turn < kOctets; ++turn) {
        incoming[next][turn].load(source + indices[turn] * sizeof(From));
      }
    }
    FSDP_UNROLL
    for (int next = 0; next < kSources; ++next) {
      if (first + next >= arithmetic.sources) break;
      FSDP_UNROLL
      for (int turn = 0; turn < kOctets; ++turn) {
        float values[kOctet];
        widenOctet<From>(incoming[next][turn], values);
        addOctet(arithmetic, first + next, values, sums[turn]);
      }
    }
  }
};

// For a run whose sum is in fp32.
FSDP_HOST_DEVICE void reduceRun(const WarpRun& run, const Arithmetic& arithmetic, Team team) {
  const VectorPart part(run, arithmetic.sources, kOctet);
  withSmallFloat(run.sourceType, [&](auto from) {
    if (part.aligned) {
      OctetReducer<decltype(from), true>::run(run, arithmetic, part, team);
    } else {
      OctetReducer<decltype(from), false>::run(run, arithmetic, part, team);
    }
  });
  part.forEachOtherScalar(run.count, team,
                          [&](uint64_t index) { reduceScalar<float>(run, arithmetic, index); });
}

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
