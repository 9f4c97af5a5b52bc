// Where a buffer is in its rank's pool, in a form that peers can check and resolve. Plain data,
// read by the host and by kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define FSDP_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FSDP_HOST_DEVICE inline
#endif

namespace fsdp {

constexpr int kMaxPoolWindows = 256;

struct Location {
  uint64_t window : 16;
  uint64_t offset : 48;
};

// A peer's pool window as this process maps it. All zero if it is not mapped.
struct MappedWindow {
  std::byte* data;
  uint64_t bytes;
};

// `table` has kMaxPoolWindows rows of `ranks` entries. Null unless all `bytes` lie in a window.
FSDP_HOST_DEVICE std::byte* resolve(const MappedWindow* table, int ranks, int rank,
                                    Location location, uint64_t bytes) {
  if (location.window >= kMaxPoolWindows) return nullptr;
  const MappedWindow window = table[static_cast<size_t>(location.window) * ranks + rank];
  if (bytes > window.bytes || location.offset > window.bytes - bytes) return nullptr;
  return window.data + location.offset;
}

}  // namespace fsdp
