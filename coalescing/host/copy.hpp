// A copy that does not first read its destination into the cache, as ordinary stores do.
// memcpy chooses that by the size of one call, and ours are the small pieces of a large message.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace fsdp {

inline void copyPastCache(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#ifdef __x86_64__
  constexpr size_t kLine = 64;
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    for (size_t part = 0; part < kLine; part += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done + part),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done + part)));
    }
  }
  // Such stores are otherwise not ordered before a later signal.
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace fsdp
