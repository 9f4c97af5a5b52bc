// A kernel's loads and stores of up to 16 bytes in global memory, from addresses of any alignment.
#pragma once

#include "coalescing/cuda/control.hpp"

#ifdef __CUDA_ARCH__
#define FSDP_UNROLL _Pragma("unroll")
#define FSDP_NO_UNROLL _Pragma("unroll 1")
// A call gives an inner loop the register file to itself; inlined, it spills the interpreter's
// state.
#define FSDP_INNER_LOOP __host__ __device__ __noinline__
#else
#define FSDP_UNROLL
#define FSDP_NO_UNROLL
#define FSDP_INNER_LOOP FSDP_HOST_DEVICE
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

template <int Bytes>
struct __attribute__((aligned(Bytes), may_alias)) Vector {
  static constexpr int kWords = Bytes / 4;

  FSDP_HOST_DEVICE void load(const std::byte* aligned) {
#ifdef __CUDA_ARCH__
    // It is read once, so it should leave the caches first. Not by the read-only path: peers write
    // staging while a kernel runs.
    *this = bitCast<Vector>(__ldcs(reinterpret_cast<const Native*>(aligned)));
#else
    *this = *reinterpret_cast<const Vector*>(aligned);
#endif
  }

  FSDP_HOST_DEVICE void store(std::byte* aligned) const {
#ifdef __CUDA_ARCH__
    // The default policy, but to global memory where a plain store would be generic.
    __stwb(reinterpret_cast<Native*>(aligned), bitCast<Native>(*this));
#else
    *reinterpret_cast<Vector*>(aligned) = *this;
#endif
  }

#ifdef __CUDA_ARCH__
  using Native =
      std::conditional_t<kWords == 1, unsigned, std::conditional_t<kWords == 2, uint2, uint4>>;
#endif

  uint32_t words[kWords];
};

FSDP_HOST_DEVICE unsigned misalignment(const std::byte* address, unsigned bytes) {
  return reinterpret_cast<uintptr_t>(address) & (bytes - 1);
}

// A lane's part of a tile of a run. Its vectors lie a warp apart, so that each of the warp's
// accesses is contiguous.
struct LaneTile {
  FSDP_HOST_DEVICE bool has(int index) const { return index * kWarpThreads < left; }
  FSDP_HOST_DEVICE ptrdiff_t offsetOf(int index, int vectorBytes) const {
    return (ptrdiff_t{first} + ptrdiff_t{index} * kWarpThreads) * vectorBytes;
  }
  FSDP_HOST_DEVICE LaneTile from(int index) const {
    return {first + index * kWarpThreads, left - index * kWarpThreads};
  }

  int first;  // among the run's vectors
  int left;   // of those, from `first` on
};

// A lane's `Count` vectors on their way from memory. Loading and using are apart, so that a thread
// can have many loads in flight. An unaligned vector lies within an aligned one and the half before
// or after that, so its loads reach up to half a vector past either of its ends.
template <int Bytes, int Count, bool Aligned>
class Incoming {
 public:
  // Vectors that the tile lacks keep their old values.
  FSDP_HOST_DEVICE void load(const std::byte* run, LaneTile tile) {
    shift_ = Aligned ? 0 : misalignment(run, Bytes);
    const ptrdiff_t wholeAt = ptrdiff_t{halfIsFirst() ? Bytes : 0} - shift_;
    ptrdiff_t halfAt = ptrdiff_t{halfIsFirst() ? Bytes / 2 : Bytes} - shift_;
    // An aligned source may be the output too, where the half after a vector is another thread's.
    if (shift_ == 0) halfAt = 0;
    FSDP_UNROLL
    for (int index = 0; index < Count; ++index) {
      if (!tile.has(index)) continue;
      wholes_[index].load(run + wholeAt + tile.offsetOf(index, Bytes));
      if (!Aligned) halves_[index].load(run + halfAt + tile.offsetOf(index, Bytes));
    }
  }

  FSDP_HOST_DEVICE Vector<Bytes> get(int index) const {
    const auto& whole = wholes_[index].words;
    const auto& half = halves_[index].words;
    // In the order of memory. By selects, where a computed index would move them out of registers.
    uint32_t words[kWords + kHalf];
    FSDP_UNROLL
    for (int word = 0; word < kWords + kHalf; ++word) {
      const uint32_t ifFirst = word < kHalf ? half[word] : whole[word - kHalf];
      const uint32_t ifLast = word < kWords ? whole[word] : half[word - kWords];
      words[word] = halfIsFirst() ? ifFirst : ifLast;
    }
    if constexpr (kHalf > 1) {
      FSDP_UNROLL
      for (int word = 0; word <= kWords; ++word)
        words[word] = shift_ & 4 ? words[word + 1] : words[word];
    }
    Vector<Bytes> result;
    FSDP_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const uint64_t pair = uint64_t{words[word + 1]} << 32 | words[word];
      result.words[word] = static_cast<uint32_t>(pair >> (shift_ % 4 * 8));
    }
    return result;
  }

 private:
  static constexpr int kWords = Vector<Bytes>::kWords;
  static constexpr int kHalf = kWords / 2;

  FSDP_HOST_DEVICE bool halfIsFirst() const { return !Aligned && shift_ >= Bytes / 2; }

  // Zeroed, as they are loaded only under a condition. Otherwise the assembler keeps their
  // registers live from the start of the kernel, and every inner loop spills.
  Vector<Bytes> wholes_[Count] = {};
  Vector<Bytes / 2> halves_[Count] = {};
  unsigned shift_ = 0;
};

// A lane sums four floats at a time. With more, a warp's fp32 stores would have gaps.
constexpr int kQuad = 4;

template <class Stored>
constexpr int kQuadBytes = kQuad * sizeof(Stored);

template <class Stored>
FSDP_HOST_DEVICE float widenFromQuad(const Vector<kQuadBytes<Stored>>& quad, int index) {
  if constexpr (std::is_same_v<Stored, float>) {
    return bitCast<float>(quad.words[index]);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    // One instruction each, which the compiler does not find by itself.
    const uint32_t pair = quad.words[index / 2];
    return bitCast<float>(index % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    return toFloat(Stored{static_cast<uint16_t>(quad.words[index / 2] >> index % 2 * 16)});
  }
}

template <class Stored>
FSDP_HOST_DEVICE Vector<kQuadBytes<Stored>> narrowToQuad(const float (&values)[kQuad]) {
  Vector<kQuadBytes<Stored>> quad{};
  FSDP_UNROLL
  for (int index = 0; index < kQuad; ++index) {
    if constexpr (std::is_same_v<Stored, float>) {
      quad.words[index] = bitCast<uint32_t>(values[index]);
    } else {
      quad.words[index / 2] |= uint32_t{narrow<Stored>(values[index]).bits} << index % 2 * 16;
    }
  }
  return quad;
}

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
