// A communicator of the virtual NCCL, and what its calls have in common. As in NCCL, one thread at
// a time makes calls on it, and any may abort it. It is never freed, so a late use is refused.
#pragma once

#include <nccl.h>

#include "tests/virtual_gpu/driver/memory.hpp"
#include "tests/virtual_gpu/nccl/mesh.hpp"

namespace vgpu::nccl {

// A PreMulSum's factor: a copy of it, or its address on the device.
struct Factor {
  ncclDataType_t type;
  const void* onDevice;
  uint64_t bits;
};

struct Failure : std::runtime_error {
  Failure(ncclResult_t code, const char* rule) : std::runtime_error(rule), code(code) {}
  ncclResult_t code;
};

inline void demand(bool holds, const char* rule, ncclResult_t code = ncclInvalidArgument) {
  if (!holds) throw Failure(code, rule);
}

// Runs a call's body, and turns its Failure or Refusal into a code.
ncclResult_t call(const std::function<void()>& body);

}  // namespace vgpu::nccl

struct ncclComm {
  ncclComm(const std::string& name, int rank, int size, vgpu::Gpu& gpu);
  // Refuses a null or destroyed communicator.
  static ncclComm& checked(ncclComm_t comm);

  const std::string name;
  vgpu::Gpu& gpu;
  vgpu::nccl::Mesh mesh;
  // NCCL runs a communicator's kernels in order, whatever their streams.
  const std::shared_ptr<vgpu::Event> latest;
  // Each graph that holds a call shares it.
  const std::shared_ptr<int> graphToken = std::make_shared<int>();
  std::vector<size_t> hosts;  // by rank
  std::map<int, vgpu::nccl::Factor> factors;
  std::map<ncclWindow_t, std::shared_ptr<ncclWindow_vidmem>> windows;
  int nextOperator = ncclNumOps;
  int splits = 0;
  std::atomic<bool> destroyed{false};
};
