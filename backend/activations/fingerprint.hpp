// A 128-bit digest of bytes, the same on the host and on a GPU. It has no PyTorch header.
//
// Each word is mixed with its position by a bijection, and the results are summed. So a change to
// one word always shows, and the digests of a buffer's slices add up to the buffer's. It is made
// to catch accidents, not an adversary.
#pragma once

#include <compare>

#include "symm_mem/location.hpp"

namespace fsdp::activations {

struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  FSDP_HOST_DEVICE void add(Digest other) {
    low += other.low;
    high += other.high;
  }
  auto operator<=>(const Digest&) const = default;
};

// The finalizer of SplitMix64.
FSDP_HOST_DEVICE uint64_t scramble(uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

FSDP_HOST_DEVICE Digest digestOfWord(uint64_t word, uint64_t position) {
  const uint64_t low = scramble(word + (position + 1) * 0x9e3779b97f4a7c15);
  return {low, scramble(low ^ (position + 1) * 0xd1b54a32d192ed03)};
}

// Of the words `first`, `first + step` and so on. The last is padded with zeros. `origin` is the
// position of the word at `data`.
FSDP_HOST_DEVICE Digest digestOfWords(const std::byte* data, uint64_t bytes, uint64_t origin,
                                      uint64_t first, uint64_t step) {
  constexpr uint64_t kWord = sizeof(uint64_t);
  Digest digest;
  uint64_t index = first;
  if (reinterpret_cast<uintptr_t>(data) % kWord == 0) {
    for (; index < bytes / kWord; index += step) {
      digest.add(digestOfWord(reinterpret_cast<const uint64_t*>(data)[index], origin + index));
    }
  }
  for (; index * kWord < bytes; index += step) {
    uint64_t word = 0;
    for (uint64_t byte = 0; byte < kWord && index * kWord + byte < bytes; ++byte) {
      word |= static_cast<uint64_t>(data[index * kWord + byte]) << 8 * byte;
    }
    digest.add(digestOfWord(word, origin + index));
  }
  return digest;
}

// Adds to `sum`, which is on the GPU, as is `data`. Throws Unavailable.
void launchDigest(const std::byte* data, uint64_t bytes, uint64_t origin, Digest* sum,
                  void* stream);

}  // namespace fsdp::activations
