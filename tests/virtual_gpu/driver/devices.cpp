// Devices and their primary contexts. A context's handle is its Gpu.
#include <cstring>

#include "tests/virtual_gpu/driver/memory.hpp"

using namespace vgpu;

namespace {

// An H100's, but for the number of SMs.
int attributeOf(CUdevice_attribute which, int ordinal) {
  const Gpu& gpu = Process::get().gpu(ordinal);
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return gpu.settings.smCount;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return 1'500'000;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return Process::get().indexOf(gpu) + 1;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
      return 1;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      return setting("VGPU_MULTICAST", 0) != 0 ? 1 : 0;
    default:
      return 0;
  }
}

int indexOf(int ordinal) {
  return Process::get().indexOf(Process::get().gpu(ordinal));
}

Gpu* retain(int ordinal) {
  Gpu& gpu = Process::get().gpu(ordinal);
  Process::get().hasContext[ordinal] = true;
  return &gpu;
}

}  // namespace

CUresult cuInit(unsigned flags) {
  return driverCall([&] { require(flags == 0, "cuInit has no flags"); });
}

CUresult cuDriverGetVersion(int* version) {
  *version = static_cast<int>(setting("VGPU_DRIVER", 13000));
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return static_cast<cudaError_t>(cuDriverGetVersion(version));
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return runtimeCall([&] { *count = static_cast<int>(Process::get().gpus.size()); });
}

CUresult cuDeviceGetCount(int* count) {
  return driverCall([&] { *count = static_cast<int>(Process::get().gpus.size()); });
}

cudaError_t cudaGetDevice(int* ordinal) {
  const Gpu* current = contexts().back();
  *ordinal = current != nullptr ? current->settings.ordinal : 0;
  // torch asks at every operator, and a real runtime answers without the driver.
  return current != nullptr ? cudaSuccess : runtimeCall([] {});
}

cudaError_t cudaSetDevice(int ordinal) {
  return runtimeCall([&] { contexts().back() = retain(ordinal); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driverCall([&] { *device = Process::get().gpu(ordinal).settings.ordinal; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return driverCall([&] { *context = reinterpret_cast<CUcontext>(retain(device)); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return driverCall([&] {
    *flags = 0;
    *active = Process::get().hasContext[Process::get().gpu(device).settings.ordinal] ? 1 : 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driverCall([&] { *context = reinterpret_cast<CUcontext>(contexts().back()); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return driverCall([&] { *device = currentGpu().settings.ordinal; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driverCall([&] { contexts().back() = reinterpret_cast<Gpu*>(context); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return driverCall([&] {
    require(context != nullptr, "a null context", Error::InvalidContext);
    contexts().push_back(reinterpret_cast<Gpu*>(context));
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return driverCall([&] {
    require(contexts().back() != nullptr, "no context is current", Error::InvalidContext);
    if (context != nullptr) *context = reinterpret_cast<CUcontext>(contexts().back());
    contexts().pop_back();
    if (contexts().empty()) contexts().push_back(nullptr);
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtimeCall([&] {
    currentGpu().synchronize();
    unsafeDuringCapture();
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return driverCall([&] { *value = attributeOf(which, device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int ordinal) {
  return runtimeCall(
      [&] { *value = attributeOf(static_cast<CUdevice_attribute>(which), ordinal); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  return runtimeCall([&] {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "Virtual GPU");
    properties->uuid = uuidOf(indexOf(ordinal));
    properties->totalGlobalMem = memoryCapacity();
    properties->pciBusID = attributeOf(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, ordinal);
    properties->major = attributeOf(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal);
    properties->multiProcessorCount =
        attributeOf(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal);
    properties->warpSize = attributeOf(CU_DEVICE_ATTRIBUTE_WARP_SIZE, ordinal);
    properties->maxThreadsPerBlock =
        attributeOf(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, ordinal);
    properties->maxThreadsPerMultiProcessor =
        attributeOf(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, ordinal);
    properties->unifiedAddressing = 1;
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  return driverCall([&] { snprintf(name, length, "Virtual GPU"); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return driverCall([&] { *uuid = uuidOf(indexOf(device)); });
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  return driverCall([&] { snprintf(text, length, "%s", busIdOf(indexOf(device)).c_str()); });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int ordinal) {
  return runtimeCall([&] { snprintf(text, length, "%s", busIdOf(indexOf(ordinal)).c_str()); });
}

// Without NVLink too: over PCIe, as most servers allow.
cudaError_t cudaDeviceCanAccessPeer(int* can, int ordinal, int peer) {
  return runtimeCall([&] { *can = indexOf(ordinal) != indexOf(peer) ? 1 : 0; });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return runtimeCall([&] {
    require(flags == 0, "the flags are reserved");
    require(&Process::get().gpu(peer) != &currentGpu(), "not a peer", Error::InvalidDevice);
  });
}
