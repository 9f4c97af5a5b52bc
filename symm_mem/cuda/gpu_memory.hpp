// MemoryDriver for a real GPU.
#pragma once

#include "symm_mem/cuda/memory_driver.hpp"

namespace fsdp {

// Throws Unavailable if the driver or the device cannot share memory.
std::unique_ptr<MemoryDriver> openGpuMemory(int ordinal);

// Whether the GPU may share memory with other nodes over NVLink. NCCL requires the same, and more.
bool isOnFabric(int ordinal);

}  // namespace fsdp
