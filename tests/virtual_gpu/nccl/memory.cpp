// NCCL's allocator, and the registration of memory with a communicator.
#include "tests/virtual_gpu/nccl/memory.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include "tests/virtual_gpu/nccl/communicator.hpp"

using namespace vgpu;
using namespace vgpu::nccl;

namespace {

void checkDriver(CUresult result) {
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  demand(result == CUDA_SUCCESS, text, ncclUnhandledCudaError);
}

CUmemLocation currentLocation() {
  return {CU_MEM_LOCATION_TYPE_DEVICE, currentGpu().settings.ordinal};
}

// Takes over the handle.
char* mapWhole(CUmemGenericAllocationHandle handle, size_t bytes) {
  const CUmemAccessDesc access{currentLocation(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUdeviceptr address = 0;
  checkDriver(cuMemAddressReserve(&address, bytes, 0, 0, 0));
  checkDriver(cuMemMap(address, bytes, 0, handle, 0));
  checkDriver(cuMemSetAccess(address, bytes, &access, 1));
  checkDriver(cuMemRelease(handle));
  return static_cast<char*>(pointerOf(address));
}

CUresult unmapWhole(void* data) {
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  size_t bytes = 0;
  CUresult result = cuMemGetAddressRange(nullptr, &bytes, address);
  if (result == CUDA_SUCCESS) result = cuMemUnmap(address, bytes);
  return result == CUDA_SUCCESS ? cuMemAddressFree(address, bytes) : result;
}

fsdp::Descriptor exportMemory(void* data) {
  CUmemGenericAllocationHandle handle = 0;
  checkDriver(cuMemRetainAllocationHandle(&handle, data));
  int number = -1;
  const CUresult exported =
      cuMemExportToShareableHandle(&number, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  checkDriver(cuMemRelease(handle));
  checkDriver(exported);
  return fsdp::Descriptor(number);
}

// Where a rank's part of a window is.
struct Export {
  pid_t process;
  int descriptor;
  size_t mappingBytes;
  size_t offset;
};

std::shared_ptr<char> importMemory(const Export& part) {
  const auto path = fsdp::concat("/proc/", part.process, "/fd/", part.descriptor);
  const fsdp::Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  demand(file.get() >= 0, "a peer's memory cannot be opened", ncclSystemError);
  flock(file.get(), LOCK_SH);  // by which its maker knows that it is in use
  CUmemGenericAllocationHandle handle = 0;
  checkDriver(cuMemImportFromShareableHandle(&handle, pointerOf(file.get()),
                                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  return {mapWhole(handle, part.mappingBytes), unmapWhole};
}

}  // namespace

struct ncclWindow_vidmem {
  std::vector<char*> parts;  // by rank
  std::vector<std::shared_ptr<char>> mappings;
};

void* vgpu::nccl::peerPointer(ncclWindow_t window, size_t offset, int peer) {
  char* part = window->parts.at(peer);
  return part != nullptr ? part + offset : nullptr;
}

ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  return call([&] {
    bytes = (bytes + kGranule - 1) / kGranule * kGranule;
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location = currentLocation();
    CUmemGenericAllocationHandle handle = 0;
    checkDriver(cuMemCreate(&handle, bytes, &properties, 0));
    *data = mapWhole(handle, bytes);
  });
}

ncclResult_t ncclMemFree(void* data) {
  return call([&] {
    currentGpu().synchronize();
    checkDriver(unmapWhole(data));
  });
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, size_t, void** handle) {
  return call([&] {
    ncclComm::checked(comm);
    *handle = data;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void*) {
  return call([&] { ncclComm::checked(comm); });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t given, void* data, size_t, ncclWindow_t* result,
                                    int) {
  return call([&] {
    ncclComm& comm = ncclComm::checked(given);
    const Region region = regionAt(data).value_or(Region{});
    demand(region.kind == Region::Kind::Mapped,
           "a window needs memory from ncclMemAlloc or from cuMemCreate");
    demand(reinterpret_cast<uintptr_t>(data) % NCCL_WIN_REQUIRED_ALIGNMENT == 0,
           "a window must be aligned to 4096 bytes");
    const fsdp::Descriptor file = exportMemory(data);
    const auto offset = static_cast<size_t>(static_cast<char*>(data) - region.start);
    const auto exports =
        comm.mesh.allGather(Channel::Bootstrap, Export{getpid(), file.get(), region.bytes, offset});

    const auto window = std::make_shared<ncclWindow_vidmem>();
    window->parts.resize(comm.mesh.size);
    window->parts[comm.mesh.rank] = static_cast<char*>(data);
    for (int peer = 0; peer < comm.mesh.size; ++peer) {
      if (peer == comm.mesh.rank || comm.hosts[peer] != comm.hosts[comm.mesh.rank]) continue;
      window->mappings.push_back(importMemory(exports[peer]));
      window->parts[peer] = window->mappings.back().get() + exports[peer].offset;
    }
    comm.mesh.allGather(Channel::Bootstrap, 0);  // the peers have opened the file
    comm.windows[window.get()] = window;
    *result = window.get();
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return call([&] {
    auto& windows = ncclComm::checked(comm).windows;
    demand(window == nullptr || windows.erase(window) == 1, "no such window");
  });
}

// The host's side of the device API, whose own header differs between releases.
extern "C" {

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void** data) {
  return call([&] {
    demand(window != nullptr && peer >= 0 && peer < std::ssize(window->parts),
           "the window is null, or the peer is out of range");
    *data = peerPointer(window, offset, peer);
  });
}

// There is no multicast.
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t, size_t, void** data) {
  *data = nullptr;
  return ncclSuccess;
}

// Only kernels read a device communicator, and those that do are refused.
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void*, void*) {
  return call([&] { ncclComm::checked(comm).mesh.allGather(Channel::Bootstrap, 0); });
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void*) {
  return call([&] { ncclComm::checked(comm); });
}

}  // extern "C"
