// A lane's part of the fp32 sums of one tile, in registers: `Quads` quads that lie a warp apart.
// It gives the bits that Arithmetic gives for each element alone.
#pragma once

#include "coalescing/cuda/operands.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

struct Quad {
  float values[kQuad];
};

// A call, as a division is long and every loop would have one for each of its sums.
FSDP_INNER_LOOP Quad divide(Quad quad, float divisor) {
  FSDP_UNROLL
  for (float& value : quad.values) value /= divisor;
  return quad;
}

template <int Quads>
class TileSums {
 public:
  // Starts from what any first term replaces, so the first source needs no code of its own.
  FSDP_HOST_DEVICE explicit TileSums(Reduction reduction) {
    const auto infinity = bitCast<float>(0x7f800000U);
    float identity = -0.0F;
    if (reduction == Reduction::Min) identity = infinity;
    if (reduction == Reduction::Max) identity = -infinity;
    update([&](float /*sum*/) { return identity; });
  }

  // Takes one source's terms, each by `sum = combine(sum, value)`.
  template <class From, class Loaded, class Combine>
  FSDP_HOST_DEVICE void take(const Loaded& loaded, Combine combine) {
    FSDP_UNROLL
    for (int quad = 0; quad < Quads; ++quad) takeQuad<From>(quad, loaded.get(quad), combine);
  }

  // Writes the results of the tile that begins at quad `first`. Their type is fp32 or `From`, or
  // any if that is fp32.
  template <class From>
  FSDP_HOST_DEVICE void finish(const RunTable& run, int first) {
    // Over a power of two, a product gives the bits of the quotient in a tenth of the time.
    const auto divisor = static_cast<float>(run.divisor);
    if ((run.divisor & (run.divisor - 1)) == 0) {
      const auto inverse = bitCast<float>(2 * bitCast<uint32_t>(1.0F) - bitCast<uint32_t>(divisor));
      update([&](float sum) { return sum * inverse; });
    } else {
      FSDP_UNROLL
      for (Quad& quad : sums_) quad = divide(quad, divisor);
    }
    update([&](float sum) { return sum * run.scale; });
    const LaneTile tile{first, run.vectors - first};
    if (run.toType == Scalar::F32) return store<float>(run.to, tile, run.accumulate);
    if constexpr (std::is_same_v<From, float>) {
      if (run.toType == Scalar::F16) return store<Half>(run.to, tile, run.accumulate);
    }
    store<std::conditional_t<std::is_same_v<From, Half>, Half, BFloat16>>(run.to, tile,
                                                                          run.accumulate);
  }

 private:
  template <class To>
  FSDP_HOST_DEVICE void store(std::byte* aligned, LaneTile tile, bool accumulate) {
    // As many old values at once as there are registers for.
    constexpr int kAtOnce = Quads < 4 ? Quads : 4;
    if (accumulate) {
      FSDP_UNROLL
      for (int done = 0; done < Quads; done += kAtOnce) {
        Incoming<kQuadBytes<To>, kAtOnce, /*Aligned=*/true> old;
        old.load(aligned, tile.from(done));
        FSDP_UNROLL
        for (int quad = 0; quad < kAtOnce; ++quad) {
          takeQuad<To>(done + quad, old.get(quad), Arithmetic::add<float>);
        }
      }
    }
    FSDP_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      const auto narrowed = narrowToQuad<To>(sums_[quad].values);
      if (tile.has(quad)) narrowed.store(aligned + tile.offsetOf(quad, kQuadBytes<To>));
    }
  }

  template <class From, class Combine>
  FSDP_HOST_DEVICE void takeQuad(int quad, const Vector<kQuadBytes<From>>& values,
                                 Combine combine) {
    FSDP_UNROLL
    for (int index = 0; index < kQuad; ++index) {
      sums_[quad].values[index] =
          combine(sums_[quad].values[index], widenFromQuad<From>(values, index));
    }
  }

  template <class Change>
  FSDP_HOST_DEVICE void update(Change change) {
    FSDP_UNROLL
    for (auto& quad : sums_) {
      FSDP_UNROLL
      for (float& sum : quad.values) sum = change(sum);
    }
  }

  Quad sums_[Quads] = {};
};

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
