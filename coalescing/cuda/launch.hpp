// Our kernels' entry points on a real GPU, whose context must be current. They throw Unavailable.
#pragma once

#include "coalescing/cuda/control.hpp"

struct CUstream_st;

namespace fsdp {

// Loading a kernel at its first launch may wait for running kernels, which may be waiting for it.
void loadKernels();
void launchKernel(const KernelArguments& arguments, int blocks, CUstream_st* stream);
// Sends the bytes as kernel arguments, which never waits and needs no pinned memory.
// `to` and `bytes` must be multiples of eight.
void launchUpload(std::byte* to, const void* from, size_t bytes, CUstream_st* stream);

}  // namespace fsdp
