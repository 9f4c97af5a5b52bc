// Reduces a run from every source in one pass. The inner loop is bound by its instructions before
// it is by memory, so whatever can be decided outside it is a template parameter.
#pragma once

#include <algorithm>
#include <bit>

#include "coalescing/cuda/team_run.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

// For any types, and slow: each load waits for the one before.
template <class Sum>
FSDP_HOST_DEVICE void reduceScalar(const Run& run, const Arithmetic& arithmetic) {
  Sum sum = arithmetic.term(load<Sum>(run.sourceType, run.source(0), 0), 0);
  for (int source = 1; source < arithmetic.sources; ++source) {
    const Sum value = load<Sum>(run.sourceType, run.source(source), 0);
    sum = arithmetic.combine(sum, arithmetic.term(value, source));
  }
  sum = arithmetic.finish(sum);
  if (arithmetic.accumulate) sum = Arithmetic::add(sum, load<Sum>(run.toType, run.to, 0));
  store(run.toType, run.to, 0, sum);
}

// For up to `Sources` sources. `Adds` unless the reduction is a minimum or a maximum.
template <class From, bool Aligned, int Sources, bool Adds>
class OctetReducer {
 public:
  FSDP_INNER_LOOP static void run(const Run run, const Arithmetic arithmetic, const Team team) {
    const VectorPart<kOctet, Aligned> part(run);
    const std::byte* sources[Sources] = {};
    FSDP_UNROLL
    for (int source = 0; source < Sources; ++source) {
      if (source < arithmetic.sources) sources[source] = run.source(source);
    }
    const Finisher finisher(arithmetic);
    Loads loads = {};  // see Incoming
    for (uint64_t unit = team.firstUnit<kTurns>(); unit < part.units;
         unit += kTurns * team.threads()) {
      const uint64_t index = part.head + unit * kOctet;
      const int left = atMost(part.units - unit, kTurns * kWarpThreads);
      float sums[kTurns][kOctet] = {};
      FSDP_UNROLL
      for (int first = 0; first < Sources; first += kAtOnce) {
        loadSources(sources, arithmetic.sources, first, index, left, loads);
        addSources(arithmetic, first, loads, sums);
      }
      finisher.scale(sums);
      withSmallFloat(run.toType, [&](auto to) {
        storeSums<decltype(to)>(run.to + index * sizeof(to), arithmetic.accumulate, left, sums);
      });
    }
    part.forEachOtherScalar(run.count, team,
                            [&](uint64_t index) { reduceEdge(run, arithmetic, sources, index); });
  }

 private:
  // Sixteen addresses take the registers of half the loads.
  static constexpr int kBudget = Sources > 8 ? kVectorsInFlight / 2 : kVectorsInFlight;
  static constexpr int kOctetsInFlight = kBudget / (kOctetVectors<From> + (Aligned ? 0 : 1));
  static constexpr int kAtOnce = std::min<int>(Sources, std::bit_floor<unsigned>(kOctetsInFlight));
  static constexpr int kTurns =
      std::min(kOctetsInFlight / kAtOnce, Aligned && sizeof(From) == 2 ? 4 : 2);
  using Loads = Incoming<kOctetVectors<From>, Aligned>[kAtOnce][kTurns];

  // Arithmetic::finish. Over a power of two, a product gives the bits of the quotient sooner.
  struct Finisher {
    FSDP_HOST_DEVICE explicit Finisher(const Arithmetic& arithmetic)
        : factor(static_cast<float>(arithmetic.scale)) {
      const int ranks = arithmetic.reduction == Reduction::Avg ? arithmetic.sources : 1;
      divides = (ranks & (ranks - 1)) != 0;
      operand = divides ? static_cast<float>(ranks) : 1.0F / static_cast<float>(ranks);
    }

    FSDP_HOST_DEVICE void scale(float (&sums)[kTurns][kOctet]) const {
      if (divides) {
        forEachOf(sums, [&](float& sum) { sum = sum / operand * factor; });
      } else {
        forEachOf(sums, [&](float& sum) { sum = sum * operand * factor; });
      }
    }

    float factor;
    float operand;
    bool divides;
  };

  template <class Visit>
  FSDP_HOST_DEVICE static void forEachOf(float (&values)[kTurns][kOctet], Visit visit) {
    FSDP_UNROLL
    for (int index = 0; index < kTurns * kOctet; ++index) {
      visit(values[index / kOctet][index % kOctet]);
    }
  }

  FSDP_HOST_DEVICE static void loadSources(const std::byte* const (&sources)[Sources], int count,
                                           int first, uint64_t index, int left, Loads& loads) {
    FSDP_UNROLL
    for (int next = 0; next < kAtOnce; ++next) {
      if (first + next >= count) break;
      FSDP_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        if (turn > 0 && turn * kWarpThreads >= left) continue;
        loads[next][turn].load(sources[first + next] + index * sizeof(From), turn * kWarpThreads);
      }
    }
  }

  // Past the end a thread sums stale values, and does not store them.
  FSDP_HOST_DEVICE static void addSources(const Arithmetic& arithmetic, int first,
                                          const Loads& loads, float (&sums)[kTurns][kOctet]) {
    FSDP_UNROLL
    for (int next = 0; next < kAtOnce; ++next) {
      const int source = first + next;
      if (source >= arithmetic.sources) break;
      float terms[kTurns][kOctet];
      FSDP_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) widenOctet<From>(loads[next][turn], terms[turn]);
      if (Adds && arithmetic.reduction == Reduction::PremulSum) {
        const auto factor = static_cast<float>(arithmetic.factors[source]);
        forEachOf(terms, [&](float& term) { term *= factor; });
      }
      FSDP_UNROLL
      for (int index = 0; index < kTurns * kOctet; ++index) {
        float& sum = sums[index / kOctet][index % kOctet];
        const float term = terms[index / kOctet][index % kOctet];
        sum = source == 0 ? term : combine(arithmetic, sum, term);
      }
    }
  }

  FSDP_HOST_DEVICE static float combine(const Arithmetic& arithmetic, float sofar, float next) {
    return Adds ? sofar + next : arithmetic.combine(sofar, next);
  }

  template <class To>
  FSDP_HOST_DEVICE static void storeSums(std::byte* to, bool accumulate, int left,
                                         float (&sums)[kTurns][kOctet]) {
    FSDP_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kWarpThreads >= left) break;
      std::byte* octet = to + sizeof(To) * kOctet * kWarpThreads * turn;
      if (accumulate) {
        Incoming<kOctetVectors<To>, true> incoming;
        incoming.load(octet, 0);
        float old[kOctet];
        widenOctet<To>(incoming, old);
        FSDP_UNROLL
        for (int index = 0; index < kOctet; ++index) sums[turn][index] += old[index];
      }
      storeOctet<To>(octet, sums[turn]);
    }
  }

  // As reduceScalar, but with all its loads in flight at once.
  FSDP_HOST_DEVICE static void reduceEdge(const Run& run, const Arithmetic& arithmetic,
                                          const std::byte* const (&sources)[Sources],
                                          uint64_t index) {
    From values[Sources] = {};
    FSDP_UNROLL
    for (int source = 0; source < Sources; ++source) {
      if (source >= arithmetic.sources) continue;
      values[source] = reinterpret_cast<const From*>(sources[source])[index];
    }
    float sum = arithmetic.term(widen<float>(values[0]), 0);
    FSDP_UNROLL
    for (int source = 1; source < Sources; ++source) {
      if (source >= arithmetic.sources) break;
      sum = combine(arithmetic, sum, arithmetic.term(widen<float>(values[source]), source));
    }
    sum = arithmetic.finish(sum);
    if (arithmetic.accumulate) sum += load<float>(run.toType, run.to, index);
    store(run.toType, run.to, index, sum);
  }
};

template <class From, bool Aligned>
FSDP_HOST_DEVICE void addRun(const Run& run, const Arithmetic& arithmetic, Team team) {
  if (arithmetic.sources <= 2)
    return OctetReducer<From, Aligned, 2, true>::run(run, arithmetic, team);
  if (arithmetic.sources <= 8)
    return OctetReducer<From, Aligned, 8, true>::run(run, arithmetic, team);
  OctetReducer<From, Aligned, kMaxDeviceRanks, true>::run(run, arithmetic, team);
}

// For a run whose sum is in fp32.
FSDP_HOST_DEVICE void reduceRun(const Run& run, const Arithmetic& arithmetic, Team team) {
  const uint64_t headBytes = scalarsToAlign(run) * sizeOf(run.sourceType);
  unsigned misaligned = 0;
  for (int source = 0; source < arithmetic.sources; ++source) {
    misaligned |= misalignment(run.source(source) + headBytes);
  }
  withSmallFloat(run.sourceType, [&](auto from) {
    using From = decltype(from);
    if (arithmetic.reduction >= Reduction::Min) {
      OctetReducer<From, false, kMaxDeviceRanks, false>::run(run, arithmetic, team);
    } else if (misaligned == 0) {
      addRun<From, true>(run, arithmetic, team);
    } else {
      addRun<From, false>(run, arithmetic, team);
    }
  });
}

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
