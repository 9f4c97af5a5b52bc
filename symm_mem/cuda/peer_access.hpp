// Whether a GPU should touch another's memory. Over PCIe that is often slower than what NCCL does,
// and wrong under some IOMMU settings, so it takes NVLink, and NCCL's variables have the last word.
// Any thread may call it.
#pragma once

#include "symm_mem/cuda/driver.hpp"
#include "symm_mem/cuda/nvlinks.hpp"

namespace fsdp {

class PeerAccess {
 public:
  explicit PeerAccess(const DeviceContext& device);

  // This GPU and this process's settings, for a peer to pass to require().
  std::string describe() const;
  // Throws Unavailable unless the peer is on this same GPU, or may be reached.
  void require(const std::string& peer) const;

 private:
  std::string uuid_;
  std::string busId_;
  NvLinks links_;
  std::string nvmlError_;
};

}  // namespace fsdp
