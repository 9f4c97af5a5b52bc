#include "backend/cuda/gpu.hpp"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <bit>
#include <map>
#include <mutex>

#include "coalescing/cuda/gpu_device.hpp"
#include "symm_mem/cuda/gpu_memory.hpp"
#include "symm_mem/cuda/vmm_provider.hpp"

namespace fsdp {
namespace {

struct OpenGpu {
  explicit OpenGpu(int ordinal)
      : device(openGpuDevice(ordinal)), driver(openGpuMemory(ordinal)), memory(*driver) {}

  std::unique_ptr<Device> device;
  std::unique_ptr<MemoryDriver> driver;
  VmmProvider memory;
};

}  // namespace

const bool kBuiltWithCuda = true;

void listenForFreedSegments(void (*listener)(int ordinal, std::byte* data)) {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([listener](const auto& event) {
    if (event.action_ != decltype(event.action_)::SEGMENT_FREE) return;
    listener(event.device_, std::bit_cast<std::byte*>(event.addr_));
  });
}

Gpu gpuAt(int ordinal) {
  static std::mutex mutex;
  static auto* gpus = new std::map<int, OpenGpu>;
  const std::lock_guard lock(mutex);
  OpenGpu& gpu = gpus->try_emplace(ordinal, ordinal).first->second;
  return {*gpu.device, gpu.memory};
}

bool hasFabric(int ordinal) {
  return isOnFabric(ordinal);
}

StreamHandle handleOf(c10::Stream stream) {
  return c10::cuda::CUDAStream(stream).stream();
}

bool queryBesideCaptures(c10::Device device, const std::function<bool()>& query) noexcept {
  try {
    const c10::cuda::CUDAGuard onDevice(device);
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    return query();
  } catch (const std::exception&) {
    return true;
  }
}

uint64_t captureOf(c10::Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(c10::cuda::CUDAStream(stream).stream(), &status, &id));
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

}  // namespace fsdp
