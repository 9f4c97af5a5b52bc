// Device for a real GPU.
#pragma once

#include "coalescing/cuda/device.hpp"

namespace fsdp {

// Loads our kernels. Throws Unavailable if the driver, the GPU or this build cannot run them.
std::unique_ptr<Device> openGpuDevice(int ordinal);

}  // namespace fsdp
