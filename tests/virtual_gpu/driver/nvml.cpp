// NVML: the machine's GPUs and the links between them. It works without starting CUDA, and ignores
// CUDA_VISIBLE_DEVICES. A device's handle is its index plus one.
#include <cstring>

#include "tests/virtual_gpu/driver/process.hpp"

using namespace vgpu;

namespace {

enum Result : int {  // NOLINT(performance-enum-size): NVML's ABI
  kSuccess = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
};

// nvmlPciInfo_t
struct PciInfo {
  std::array<char, 16> legacyBusId;
  unsigned domain, bus, device, deviceId, subsystemId;
  std::array<char, 32> busId;
};

using Handle = uintptr_t;

constexpr unsigned kLinks = 18;
constexpr int kSwitchBus = 0xf0;
std::atomic<int> users{0};

Result check(Handle handle) {
  if (users == 0) return kUninitialized;
  return handle >= 1 && handle <= static_cast<Handle>(installedGpus()) ? kSuccess
                                                                       : kInvalidArgument;
}

std::string_view links() {
  const char* name = getenv("VGPU_LINKS");
  return name != nullptr ? name : "switch";
}

// The PCI bus at the far end of a GPU's links, or zero if they are down.
int farEnd(Handle handle) {
  if (links() == "switch") return kSwitchBus;
  const int partner = static_cast<int>(handle - 1) ^ 1;
  return links() == "pairs" && partner < installedGpus() ? partner + 1 : 0;
}

Result checkLink(Handle handle, unsigned link, bool mustBeUp) {
  if (const Result result = check(handle); result != kSuccess) return result;
  if (link >= kLinks) return kInvalidArgument;
  return links() == "none" || (mustBeUp && farEnd(handle) == 0) ? kNotSupported : kSuccess;
}

PciInfo pciInfoOf(int bus) {
  PciInfo info{};
  info.bus = bus;
  snprintf(info.legacyBusId.data(), info.legacyBusId.size(), "%s", busIdOf(bus - 1).c_str());
  snprintf(info.busId.data(), info.busId.size(), "0000%s", info.legacyBusId.data());
  return info;
}

}  // namespace

extern "C" {

Result nvmlInit_v2() {
  ++users;
  return kSuccess;
}

Result nvmlInit() {
  return nvmlInit_v2();
}

Result nvmlShutdown() {
  if (users == 0) return kUninitialized;
  --users;
  return kSuccess;
}

const char* nvmlErrorString(Result result) {
  return result == kNotSupported ? "Not Supported" : "refused by the virtual GPU";
}

Result nvmlSystemGetCudaDriverVersion_v2(int* version) {
  cuDriverGetVersion(version);
  return kSuccess;
}

Result nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installedGpus();
  return users > 0 ? kSuccess : kUninitialized;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  return check(*handle = index + 1);
}

Result nvmlDeviceGetHandleByPciBusId_v2(const char* busId, Handle* handle) {
  const char* bus = strchr(busId, ':');
  if (bus == nullptr) return kInvalidArgument;
  if (links() == "unknown") return kNotFound;
  const Result result = check(*handle = strtoul(bus + 1, nullptr, 16));
  return result == kInvalidArgument ? kNotFound : result;
}

Result nvmlDeviceGetPciInfo_v3(Handle handle, PciInfo* info) {
  *info = pciInfoOf(static_cast<int>(handle));
  return check(handle);
}

Result nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned* count) {
  *count = 0;
  return check(handle);
}

Result nvmlDeviceGetNvLinkState(Handle handle, unsigned link, int* active) {
  *active = farEnd(handle) != 0 ? 1 : 0;
  return checkLink(handle, link, /*mustBeUp=*/false);
}

Result nvmlDeviceGetNvLinkRemoteDeviceType(Handle handle, unsigned link, int* type) {
  constexpr int kGpu = 0;
  constexpr int kSwitch = 2;
  *type = farEnd(handle) == kSwitchBus ? kSwitch : kGpu;
  return checkLink(handle, link, /*mustBeUp=*/true);
}

Result nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle handle, unsigned link, PciInfo* info) {
  *info = pciInfoOf(farEnd(handle));
  return checkLink(handle, link, /*mustBeUp=*/true);
}

// Reads and writes work over PCIe too.
Result nvmlDeviceGetP2PStatus(Handle first, Handle second, int capability, int* status) {
  constexpr int kNvLinkCapability = 2;
  constexpr int kStatusNotSupported = 5;
  const bool linked = farEnd(first) == kSwitchBus || farEnd(first) == static_cast<int>(second);
  *status = capability != kNvLinkCapability || linked ? 0 : kStatusNotSupported;
  return std::max(check(first), check(second));
}

}  // extern "C"
