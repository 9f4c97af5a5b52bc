// Sixteen-byte loads and stores for kernels, from addresses of any alignment.
#pragma once

#include "coalescing/element.hpp"

#ifdef __CUDA_ARCH__
#define FSDP_UNROLL _Pragma("unroll")
// A call gives an inner loop the register file to itself; inlined, it spills the interpreter's
// state.
#define FSDP_INNER_LOOP __host__ __device__ __noinline__
#else
#define FSDP_UNROLL
#define FSDP_INNER_LOOP FSDP_HOST_DEVICE
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's members

namespace fsdp {

constexpr unsigned kVectorBytes = 16;

struct __attribute__((aligned(kVectorBytes), may_alias)) Vector {
  uint32_t words[4];
};

FSDP_HOST_DEVICE unsigned misalignment(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
}

// `Count` vectors on their way from memory. Loading and using are apart, so that a thread can have
// many loads in flight. An unaligned load reads the aligned vectors that cover it: up to sixteen
// bytes more on either side.
// Zero one that is loaded only under a condition. Otherwise the assembler keeps its registers live
// from the start of the kernel, and every inner loop spills.
template <int Count, bool Aligned>
class Incoming {
 public:
  FSDP_HOST_DEVICE void load(const std::byte* address) {
    shift_ = Aligned ? 0 : misalignment(address);
    const auto* vectors = reinterpret_cast<const Vector*>(address - shift_);
    FSDP_UNROLL
    for (int index = 0; index < kLoaded; ++index) {
      // A source that is also the output is aligned, and its next vector is another thread's.
      if (index < Count || shift_ != 0) raw_[index] = vectors[index];
    }
  }

  FSDP_HOST_DEVICE Vector get(int index) const {
    if constexpr (Aligned) {
      return raw_[index];
    } else {
      // Selects, where a computed index would move the words out of registers.
      uint32_t words[8];
      FSDP_UNROLL
      for (int word = 0; word < 8; ++word) words[word] = raw_[index + word / 4].words[word % 4];
      FSDP_UNROLL
      for (int word = 0; word < 6; ++word) words[word] = shift_ & 8 ? words[word + 2] : words[word];
      FSDP_UNROLL
      for (int word = 0; word < 5; ++word) words[word] = shift_ & 4 ? words[word + 1] : words[word];
      Vector result;
      FSDP_UNROLL
      for (int word = 0; word < 4; ++word) {
        const uint64_t pair = uint64_t{words[word + 1]} << 32 | words[word];
        result.words[word] = static_cast<uint32_t>(pair >> (shift_ % 4 * 8));
      }
      return result;
    }
  }

 private:
  static constexpr int kLoaded = Aligned ? Count : Count + 1;

  Vector raw_[kLoaded];
  unsigned shift_;
};

// Eight floats of a stored type: one vector of a 16-bit type, or two of fp32.
constexpr int kOctet = 8;

template <class Stored>
constexpr int kOctetVectors = kOctet * sizeof(Stored) / kVectorBytes;

template <class Stored, class Loaded>
FSDP_HOST_DEVICE void widenOctet(const Loaded& loaded, float (&values)[kOctet]) {
  FSDP_UNROLL
  for (int index = 0; index < kOctetVectors<Stored>; ++index) {
    const Vector vector = loaded.get(index);
    FSDP_UNROLL
    for (int word = 0; word < 4; ++word) {
      const uint32_t bits = vector.words[word];
      if constexpr (std::is_same_v<Stored, float>) {
        values[4 * index + word] = bitCast<float>(bits);
      } else {
        values[ptrdiff_t{2} * word] = toFloat(Stored{static_cast<uint16_t>(bits)});
        values[2 * word + 1] = toFloat(Stored{static_cast<uint16_t>(bits >> 16)});
      }
    }
  }
}

template <class Stored>
FSDP_HOST_DEVICE void storeOctet(std::byte* aligned, const float (&values)[kOctet]) {
  FSDP_UNROLL
  for (int index = 0; index < kOctetVectors<Stored>; ++index) {
    Vector vector;
    FSDP_UNROLL
    for (int word = 0; word < 4; ++word) {
      if constexpr (std::is_same_v<Stored, float>) {
        vector.words[word] = bitCast<uint32_t>(values[4 * index + word]);
      } else {
        vector.words[word] = uint32_t{narrow<Stored>(values[2 * word + 1]).bits} << 16 |
                             narrow<Stored>(values[ptrdiff_t{2} * word]).bits;
      }
    }
    reinterpret_cast<Vector*>(aligned)[index] = vector;
  }
}

}  // namespace fsdp

// NOLINTEND(modernize-avoid-c-arrays)
