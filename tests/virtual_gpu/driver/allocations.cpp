// Ordinary device memory, stream-ordered memory and pinned host memory.
#include <sys/mman.h>

#include "tests/virtual_gpu/driver/memory.hpp"

using namespace vgpu;

namespace {

using Kind = Region::Kind;

Region regionOf(void* data, size_t bytes, Kind kind, const Gpu& gpu) {
  return {static_cast<char*>(data),    bytes,  kind, gpu.settings.ordinal,
          Process::get().indexOf(gpu), nullptr};
}

void* allocate(size_t bytes, Kind kind, const Gpu& gpu) {
  if (bytes == 0) return nullptr;
  Region region = regionOf(nullptr, bytes, kind, gpu);
  const auto charge = std::make_shared<Charge>(region.gpuIndex, region.onHost() ? 0 : bytes);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(data != MAP_FAILED, "the host has no memory for it", Error::OutOfMemory);
  madvise(data, bytes, MADV_DONTFORK);  // a forked child has none of CUDA's memory
  poison(data, std::min(bytes, kPoisonedBytes));
  region.start = static_cast<char*>(data);
  region.backing = {data, [charge, bytes](void* start) { munmap(start, bytes); }};
  addRegion(region);
  return data;
}

Region allocationAt(void* data, std::initializer_list<Kind> kinds) {
  const auto region = regionAt(data);
  require(region && region->start == data && std::ranges::count(kinds, region->kind) > 0,
          "the pointer is not from the matching allocation call");
  return region.value();
}

void* allocateNow(size_t bytes, Kind kind) {
  unsafeDuringCapture();
  return allocate(bytes, kind, currentGpu());
}

// As on a GPU, it waits for the device.
void freeNow(void* data, std::initializer_list<Kind> kinds) {
  currentGpu();
  if (data == nullptr) return;
  unsafeDuringCapture();
  const Region region = allocationAt(data, kinds);
  for (Stream* stream : Process::get().gpu(region.ordinal).streams()) {
    if (stream->inUse() && !stream->capture()) stream->synchronize();
  }
  removeRegion(region);
}

Stream& uncaptured(CUstream handle) {
  Stream& stream = useStream(handle);
  require(!stream.capture(), "the virtual GPU has no memory nodes", Error::NotSupported);
  return stream;
}

// Both ends count as writes, so that any use outside them is a race.
void* allocateInOrder(size_t bytes, CUstream handle) {
  Stream& stream = uncaptured(handle);
  void* data = allocate(bytes, Kind::StreamOrdered, stream.gpu);
  stream.enqueue({"an allocation", Engine::Frontend, [=](Execution& run) {
                    declare(run, {{data, bytes, Access::Write}});
                  }});
  return data;
}

void freeInOrder(void* data, CUstream handle) {
  const Region region = allocationAt(data, {Kind::StreamOrdered, Kind::Device});
  uncaptured(handle).enqueue({"a free", Engine::Frontend, [region](Execution& run) {
                                declare(run, {{region.start, region.bytes, Access::Write}});
                                removeRegion(region);
                              }});
}

}  // namespace

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return runtimeCall([&] { *data = allocateNow(bytes, Kind::Device); });
}

cudaError_t cudaFree(void* data) {
  return runtimeCall([&] { freeNow(data, {Kind::Device, Kind::StreamOrdered}); });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return driverCall(
      [&] { *address = reinterpret_cast<CUdeviceptr>(allocateInOrder(bytes, stream)); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return driverCall([&] { freeInOrder(pointerOf(address), stream); });
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  return runtimeCall([&] { *data = allocateNow(bytes, Kind::Pinned); });
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  return cudaHostAlloc(data, bytes, cudaHostAllocDefault);
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned) {
  return driverCall([&] { *data = allocateNow(bytes, Kind::Pinned); });
}

cudaError_t cudaFreeHost(void* data) {
  return runtimeCall([&] { freeNow(data, {Kind::Pinned}); });
}

CUresult cuMemFreeHost(void* data) {
  return driverCall([&] { freeNow(data, {Kind::Pinned}); });
}

cudaError_t cudaHostRegister(void* data, size_t bytes, unsigned) {
  return runtimeCall([&] {
    unsafeDuringCapture();
    require(data != nullptr && bytes > 0, "there is nothing to register");
    require(!regionAt(data) && !regionAt(static_cast<char*>(data) + bytes - 1),
            "part of the range is registered", Error::AlreadyRegistered);
    addRegion(regionOf(data, bytes, Kind::Registered, currentGpu()));
  });
}

cudaError_t cudaHostUnregister(void* data) {
  return runtimeCall([&] {
    require(regionAt(data).has_value(), "the pointer is not registered", Error::NotRegistered);
    freeNow(data, {Kind::Registered});
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtimeCall([&] {
    *total = memoryCapacity();
    *free = *total - usageOf(Process::get().indexOf(currentGpu())).bytes;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  return runtimeCall([&] {
    *attributes = {};
    const auto region = regionAt(data);
    if (!region) return;
    attributes->type = region->onHost() ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    // A mapping of a peer's memory belongs to the peer.
    const auto& indices = Process::get().indices;
    const auto owner = std::ranges::find(indices, region->gpuIndex);
    attributes->device =
        owner != indices.end() ? static_cast<int>(owner - indices.begin()) : region->ordinal;
    attributes->devicePointer = const_cast<void*>(data);
    if (region->onHost()) attributes->hostPointer = attributes->devicePointer;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return driverCall([&] {
    currentGpu();
    const auto region = regionAt(pointerOf(address));
    require(region.has_value(), "the address is not allocated", Error::NotFound);
    if (start != nullptr) *start = reinterpret_cast<CUdeviceptr>(region.value().start);
    if (bytes != nullptr) *bytes = region.value().bytes;
  });
}
