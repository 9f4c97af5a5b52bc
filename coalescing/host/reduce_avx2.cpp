#include "coalescing/host/reduce.hpp"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#include <array>

#include "coalescing/host/copy.hpp"
#include "coalescing/step.hpp"

// Per function and not per file, or the linker could give other files our copy of an inline one.
#define FSDP_AVX2 __attribute__((target("avx2,f16c")))

namespace fsdp {
namespace {

constexpr uint64_t kLanes = 8;
constexpr uint64_t kPairs = 2;  // in flight at once
constexpr uint64_t kStride = 2 * kLanes * kPairs;

// Sixteen scalars: the first eight and the last, unless they come from Unsorted.
struct Pair {
  __m256 low;
  __m256 high;
};

// Scalars that are stored as they were loaded, so that their order in between is free. They are
// held as the even ones and the odd ones, which takes no shuffle.
struct Unsorted : BFloat16 {};

FSDP_AVX2 __m128i load128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

FSDP_AVX2 Pair loadPair(const float* from) {
  return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + kLanes)};
}

FSDP_AVX2 Pair loadPair(const Half* from) {
  return {_mm256_cvtph_ps(load128(from)), _mm256_cvtph_ps(load128(from + kLanes))};
}

FSDP_AVX2 Pair loadPair(const BFloat16* from) {
  const __m256i bits =
      _mm256_permute4x64_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)), 0xd8);
  return {_mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), bits)),
          _mm256_castsi256_ps(_mm256_unpackhi_epi16(_mm256_setzero_si256(), bits))};
}

FSDP_AVX2 Pair loadPair(const Unsorted* from) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return {_mm256_castsi256_ps(_mm256_slli_epi32(bits, 16)),
          _mm256_castsi256_ps(_mm256_and_si256(bits, _mm256_set1_epi32(~0xffff)))};
}

FSDP_AVX2 __m256 isNan(__m256 values) {
  return _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
}

// Each lane's two results are side by side, that of `low` first.
FSDP_AVX2 __m256i roundToBFloat16(Pair values) {
  if (_mm256_movemask_ps(_mm256_cmp_ps(values.low, values.high, _CMP_UNORD_Q)) != 0) [[unlikely]] {
    const __m256 nan = _mm256_castsi256_ps(_mm256_set1_epi32(0x7fc00000));
    values = {_mm256_blendv_ps(values.low, nan, isNan(values.low)),
              _mm256_blendv_ps(values.high, nan, isNan(values.high))};
  }
  // Adding half a unit rounds ties up. They then have nothing left over, and are made even.
  const __m256i half = _mm256_set1_epi32(0x8000);
  const __m256i low = _mm256_add_epi32(_mm256_castps_si256(values.low), half);
  const __m256i high = _mm256_add_epi32(_mm256_castps_si256(values.high), half);
  const __m256i kept = _mm256_blend_epi16(_mm256_srli_epi32(low, 16), high, 0xaa);
  const __m256i leftOver = _mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xaa);
  return _mm256_andnot_si256(_mm256_subs_epu16(_mm256_set1_epi16(1), leftOver), kept);
}

FSDP_AVX2 void storeVector(void* to, __m256i bits, bool bypassCache) {
  if (bypassCache) {
    _mm256_stream_si256(static_cast<__m256i*>(to), bits);
  } else {
    _mm256_storeu_si256(static_cast<__m256i*>(to), bits);
  }
}

FSDP_AVX2 void storePair(float* to, Pair values, bool bypassCache) {
  storeVector(to, _mm256_castps_si256(values.low), bypassCache);
  storeVector(to + kLanes, _mm256_castps_si256(values.high), bypassCache);
}

FSDP_AVX2 void storePair(Half* to, Pair values, bool bypassCache) {
  const __m256i packed = _mm256_set_m128i(_mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT),
                                          _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT));
  storeVector(to, packed, bypassCache);
}

FSDP_AVX2 void storePair(BFloat16* to, Pair values, bool bypassCache) {
  // The shuffle sorts within 128-bit halves, and the permutation between them.
  const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i bits = _mm256_shuffle_epi8(roundToBFloat16(values), _mm256_set_m128i(order, order));
  storeVector(to, _mm256_permute4x64_epi64(bits, 0xd8), bypassCache);
}

FSDP_AVX2 void storePair(Unsorted* to, Pair values, bool bypassCache) {
  storeVector(to, roundToBFloat16(values), bypassCache);
}

FSDP_AVX2 Pair times(Pair values, __m256 factor) {
  return {_mm256_mul_ps(values.low, factor), _mm256_mul_ps(values.high, factor)};
}

template <Reduction Kind>
FSDP_AVX2 Pair term(Pair values, const double* factors, int source) {
  if constexpr (Kind != Reduction::PremulSum) return values;
  return times(values, _mm256_set1_ps(static_cast<float>(factors[source])));
}

template <Reduction Kind>
FSDP_AVX2 __m256 combine(__m256 sofar, __m256 next) {
  if constexpr (Kind != Reduction::Min && Kind != Reduction::Max) return _mm256_add_ps(sofar, next);
  // These return their second operand on a tie or a NaN, which keeps a NaN in `sofar`.
  const __m256 chosen =
      Kind == Reduction::Min ? _mm256_min_ps(next, sofar) : _mm256_max_ps(next, sofar);
  return _mm256_blendv_ps(chosen, next, isNan(next));
}

template <Reduction Kind>
FSDP_AVX2 Pair combine(Pair sofar, Pair next) {
  return {combine<Kind>(sofar.low, next.low), combine<Kind>(sofar.high, next.high)};
}

// `Sources` is their number, or zero if that is not known until now.
template <class From, class To, Reduction Kind, int Sources = 0>
FSDP_AVX2 void reduceVectors(const HostRun run, const Arithmetic arithmetic, uint64_t count) {
  auto* to = reinterpret_cast<To*>(run.to);
  const int sourceCount = Sources != 0 ? Sources : arithmetic.sources;
  // A copy of our own, which no store can change.
  std::array<const std::byte*, Sources != 0 ? Sources : kMaxRanks> sources;
  std::copy_n(run.sources, sourceCount, sources.begin());
  const __m256 scale = _mm256_set1_ps(static_cast<float>(arithmetic.scale));
  const __m256 divisor = _mm256_set1_ps(static_cast<float>(sourceCount));
  const bool divides = arithmetic.reduction == Reduction::Avg;
  const bool endsWithSum = Kind == Reduction::Sum && sourceCount > 1 && !divides &&
                           arithmetic.scale == 1 && !arithmetic.accumulate;
  const bool bypassCache = run.bypassCache && reinterpret_cast<uintptr_t>(to) % sizeof(__m256) == 0;

  for (uint64_t index = 0; index < count; index += kStride) {
    std::array<Pair, kPairs> sums;
    const auto sourceAt = [&](int source) {
      const From* next = reinterpret_cast<const From*>(sources[source]) + index;
      if (bypassCache) readAhead(next, kStride * sizeof(From), (count - index) * sizeof(From));
      return next;
    };
    const From* first = sourceAt(0);
    for (uint64_t pair = 0; pair < kPairs; ++pair) {
      sums[pair] = term<Kind>(loadPair(first + pair * 2 * kLanes), arithmetic.factors, 0);
    }
    for (int source = 1; source < sourceCount; ++source) {
      const From* next = sourceAt(source);
      for (uint64_t pair = 0; pair < kPairs; ++pair) {
        sums[pair] = combine<Kind>(
            sums[pair], term<Kind>(loadPair(next + pair * 2 * kLanes), arithmetic.factors, source));
      }
    }
#pragma GCC unroll 2
    for (uint64_t pair = 0; pair < kPairs; ++pair) {
      Pair sum = sums[pair];
      To* output = to + index + pair * 2 * kLanes;
      if (!endsWithSum) {
        if (divides) sum = {_mm256_div_ps(sum.low, divisor), _mm256_div_ps(sum.high, divisor)};
        sum = times(sum, scale);
        if (arithmetic.accumulate) sum = combine<Reduction::Sum>(sum, loadPair(output));
      }
      storePair(output, sum, bypassCache);
    }
  }
}

template <class From, class To>
auto kernelFor(const Arithmetic& arithmetic) {
  const Reduction reduction = arithmetic.reduction;
  if (reduction == Reduction::PremulSum) return reduceVectors<From, To, Reduction::PremulSum>;
  if (reduction == Reduction::Min) return reduceVectors<From, To, Reduction::Min>;
  if (reduction == Reduction::Max) return reduceVectors<From, To, Reduction::Max>;
  // With so few, the loop over sources would cost as much as its body.
  if (arithmetic.sources == 2) return reduceVectors<From, To, Reduction::Sum, 2>;
  return reduceVectors<From, To, Reduction::Sum>;
}

bool hasInstructions() {
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  return __builtin_cpu_supports("avx2") && (features & bit_F16C) != 0;
}

}  // namespace

uint64_t reduceWithAvx2(const HostRun& run, const Arithmetic& arithmetic) {
  static const bool supported = hasInstructions();
  if (!supported || !isSmallFloat(run.sourceType) || !isSmallFloat(run.toType)) return 0;
  const uint64_t count = run.count / kStride * kStride;
  withSmallFloat(run.sourceType, [&](auto from) {
    withSmallFloat(run.toType, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      if constexpr (std::is_same_v<From, BFloat16> && std::is_same_v<To, BFloat16>) {
        kernelFor<Unsorted, Unsorted>(arithmetic)(run, arithmetic, count);
      } else {
        kernelFor<From, To>(arithmetic)(run, arithmetic, count);
      }
    });
  });
  return count;
}

}  // namespace fsdp

#else

uint64_t fsdp::reduceWithAvx2(const HostRun& /*run*/, const Arithmetic& /*arithmetic*/) {
  return 0;
}

#endif
