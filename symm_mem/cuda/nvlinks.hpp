// Where a GPU's NVLinks lead, as NVML tells. Any thread may call it.
#pragma once

#include <string>
#include <vector>

namespace fsdp {

struct NvLinks {
  // GPUs are named by PCI address, which is the same in every container of a machine.
  std::string gpu;
  std::vector<std::string> directPeers;
  bool toSwitch = false;
};

// `busId` is from cuDeviceGetPCIBusId. Throws Unavailable.
NvLinks readNvLinks(const std::string& busId);

}  // namespace fsdp
