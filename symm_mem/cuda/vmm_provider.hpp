// Device windows from CUDA's virtual memory management, shared as file descriptors.
// Unlike legacy IPC, this does not depend on how PyTorch's allocator is set up.
#pragma once

#include "symm_mem/cuda/memory_driver.hpp"

namespace fsdp {

class VmmProvider : public Provider {
 public:
  explicit VmmProvider(MemoryDriver& driver) : driver_(driver) {}

  Window allocate(size_t bytes) override;
  Window adopt(std::byte* data) override;
  std::unique_ptr<Mapping> map(const std::string& handle) override;
  std::unique_ptr<Fence> fence() override { return driver_.fence(); }

 private:
  MemoryDriver& driver_;
};

}  // namespace fsdp
