#include "coalescing/host/reduce.hpp"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

// Per function and not per file, or the linker could give other files our copy of an inline one.
#define FSDP_AVX2 __attribute__((target("avx2,f16c")))

namespace fsdp {
namespace {

constexpr uint64_t kLanes = 8;
constexpr uint64_t kVectors = 4;  // in flight at once
constexpr uint64_t kStride = kLanes * kVectors;

FSDP_AVX2 __m256 loadLanes(const float* from) {
  return _mm256_loadu_ps(from);
}

FSDP_AVX2 __m256 loadLanes(const BFloat16* from) {
  const __m256i wide =
      _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

FSDP_AVX2 __m256 loadLanes(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

FSDP_AVX2 __m256 isNan(__m256 values) {
  return _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
}

FSDP_AVX2 __m256i roundToBFloat16(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i nudged = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  return _mm256_blendv_epi8(_mm256_srli_epi32(nudged, 16), _mm256_set1_epi32(0x7fc0),
                            _mm256_castps_si256(isNan(values)));
}

FSDP_AVX2 void storeVector(void* to, __m256i bits, bool bypassCache) {
  if (bypassCache) {
    _mm256_stream_si256(static_cast<__m256i*>(to), bits);
  } else {
    _mm256_storeu_si256(static_cast<__m256i*>(to), bits);
  }
}

FSDP_AVX2 void storePair(float* to, __m256 low, __m256 high, bool bypassCache) {
  storeVector(to, _mm256_castps_si256(low), bypassCache);
  storeVector(to + kLanes, _mm256_castps_si256(high), bypassCache);
}

FSDP_AVX2 void storePair(BFloat16* to, __m256 low, __m256 high, bool bypassCache) {
  // The pack works within 128-bit halves, and the permutation puts them back in order.
  const __m256i packed = _mm256_packus_epi32(roundToBFloat16(low), roundToBFloat16(high));
  storeVector(to, _mm256_permute4x64_epi64(packed, 0xd8), bypassCache);
}

FSDP_AVX2 void storePair(Half* to, __m256 low, __m256 high, bool bypassCache) {
  const __m256i packed = _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                          _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
  storeVector(to, packed, bypassCache);
}

template <Reduction Kind>
FSDP_AVX2 __m256 term(__m256 values, const double* factors, int source) {
  if constexpr (Kind != Reduction::PremulSum) return values;
  return _mm256_mul_ps(values, _mm256_set1_ps(static_cast<float>(factors[source])));
}

template <Reduction Kind>
FSDP_AVX2 __m256 combine(__m256 sofar, __m256 next) {
  if constexpr (Kind != Reduction::Min && Kind != Reduction::Max) return _mm256_add_ps(sofar, next);
  // These return their second operand on a tie or a NaN, which keeps a NaN in `sofar`.
  const __m256 chosen =
      Kind == Reduction::Min ? _mm256_min_ps(next, sofar) : _mm256_max_ps(next, sofar);
  return _mm256_blendv_ps(chosen, next, isNan(next));
}

template <class From, class To, Reduction Kind>
FSDP_AVX2 void reduceVectors(const HostRun run, const Arithmetic arithmetic, uint64_t count) {
  auto* to = reinterpret_cast<To*>(run.to);
  const __m256 scale = _mm256_set1_ps(static_cast<float>(arithmetic.scale));
  const __m256 divisor = _mm256_set1_ps(static_cast<float>(arithmetic.sources));
  const bool divides = arithmetic.reduction == Reduction::Avg;
  const bool bypassCache = run.bypassCache && reinterpret_cast<uintptr_t>(to) % sizeof(__m256) == 0;

  for (uint64_t index = 0; index < count; index += kStride) {
    __m256 sums[kVectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops the alignment
    const From* first = reinterpret_cast<const From*>(run.sources[0]) + index;
    for (uint64_t vector = 0; vector < kVectors; ++vector) {
      sums[vector] = term<Kind>(loadLanes(first + vector * kLanes), arithmetic.factors, 0);
    }
    for (int source = 1; source < arithmetic.sources; ++source) {
      const From* next = reinterpret_cast<const From*>(run.sources[source]) + index;
      for (uint64_t vector = 0; vector < kVectors; ++vector) {
        sums[vector] = combine<Kind>(sums[vector], term<Kind>(loadLanes(next + vector * kLanes),
                                                              arithmetic.factors, source));
      }
    }
    for (uint64_t vector = 0; vector < kVectors; ++vector) {
      if (divides) sums[vector] = _mm256_div_ps(sums[vector], divisor);
      sums[vector] = _mm256_mul_ps(sums[vector], scale);
      if (arithmetic.accumulate) {
        sums[vector] = _mm256_add_ps(sums[vector], loadLanes(to + index + vector * kLanes));
      }
    }
    for (uint64_t vector = 0; vector < kVectors; vector += 2) {
      storePair(to + index + vector * kLanes, sums[vector], sums[vector + 1], bypassCache);
    }
  }
  // Such stores are otherwise not ordered before a later signal.
  if (bypassCache) _mm_sfence();
}

template <class From, class To>
auto kernelFor(Reduction reduction) {
  if (reduction == Reduction::PremulSum) return reduceVectors<From, To, Reduction::PremulSum>;
  if (reduction == Reduction::Min) return reduceVectors<From, To, Reduction::Min>;
  if (reduction == Reduction::Max) return reduceVectors<From, To, Reduction::Max>;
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
      kernelFor<decltype(from), decltype(to)>(arithmetic.reduction)(run, arithmetic, count);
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
