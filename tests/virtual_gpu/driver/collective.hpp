// Our collective kernel as an operation, with the memory that it touches.
#pragma once

#include "coalescing/cuda/control.hpp"
#include "tests/virtual_gpu/model/stream.hpp"

namespace vgpu {

Operation collective(const fsdp::KernelArguments& arguments, int blocks);

}  // namespace vgpu
