// Turns NCCL calls into kernels on their streams: at once, or at the end of the thread's group.
#pragma once

#include "tests/virtual_gpu/nccl/communicator.hpp"

namespace vgpu::nccl {

struct Call {
  const char* name;
  ncclComm& comm;
  Stream& stream;
  std::vector<Range> ranges;
  // What NCCL's ring would send, for the counts.
  size_t bytesSent;
  // A collective has these two. All ranks' signatures must agree.
  std::array<uint64_t, 4> signature{};
  std::function<void()> run{};
  std::optional<Transfer> transfer{};
};

void submit(Call call);

}  // namespace vgpu::nccl
