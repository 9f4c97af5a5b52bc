// NCCL's windows, for the kernels that ask where a peer's part is.
#pragma once

#include <nccl.h>

namespace vgpu::nccl {

// Null for a peer on another host.
void* peerPointer(ncclWindow_t window, size_t offset, int peer);

}  // namespace vgpu::nccl
