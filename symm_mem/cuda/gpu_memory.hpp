// MemoryDriver for a real GPU.
#pragma once

#include <functional>

#include "symm_mem/cuda/memory_driver.hpp"

namespace fsdp {

// Runs `work` while no stream of the GPU is being captured, or else throws Unavailable.
// CUDA has no call that tells, so this is up to whoever knows the program's streams.
using OutsideCaptures = std::function<void(const std::function<void()>& work)>;

// Throws Unavailable if the driver or the device cannot share memory.
std::unique_ptr<MemoryDriver> openGpuMemory(int ordinal, OutsideCaptures outsideCaptures);

// Whether the GPU may share memory with other nodes over NVLink. NCCL requires the same, and more.
bool isOnFabric(int ordinal);

}  // namespace fsdp
