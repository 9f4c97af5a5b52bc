#include "coalescing/cuda/gpu_device.hpp"

#include <algorithm>
#include <vector>

#include "coalescing/cuda/launch.hpp"
#include "symm_mem/cuda/driver.hpp"

namespace fsdp {
namespace {

CUstream native(StreamHandle stream) {
  return static_cast<CUstream>(stream);
}

class GpuEvent : public Event {
 public:
  explicit GpuEvent(const DeviceContext& device) : device_(device), event_(makeEvent(device)) {}

  void record(StreamHandle stream) override { record(stream, CU_EVENT_RECORD_DEFAULT); }
  void block(StreamHandle stream) override { block(stream, CU_EVENT_WAIT_DEFAULT); }
  void recordInGraph(StreamHandle stream) override { record(stream, CU_EVENT_RECORD_EXTERNAL); }
  void blockInGraph(StreamHandle stream) override { block(stream, CU_EVENT_WAIT_EXTERNAL); }
  bool happened() override { return hasHappened(device_, event_.get()); }

 private:
  void record(StreamHandle stream, unsigned flags) {
    const ContextScope scope(device_);
    FSDP_CU(cuEventRecordWithFlags, event_.get(), native(stream), flags);
  }
  void block(StreamHandle stream, unsigned flags) {
    const ContextScope scope(device_);
    FSDP_CU(cuStreamWaitEvent, native(stream), event_.get(), flags);
  }

  DeviceContext device_;
  OwnedEvent event_;
};

CUstreamBatchMemOpParams translate(const MemoryOp& op) {
  using Kind = MemoryOp::Kind;
  const bool wide = op.kind == Kind::Write64 || op.kind == Kind::AwaitEqual64;
  CUstreamBatchMemOpParams native{};
  const auto fill = [&](auto& fields, CUstreamBatchMemOpType operation, unsigned flags) {
    fields.operation = operation;
    fields.address = devicePointer(op.address);
    fields.flags = flags;
    if (wide) {
      fields.value64 = op.value;
    } else {
      fields.value = static_cast<uint32_t>(op.value);
    }
  };
  if (op.kind <= Kind::Release32) {
    // Only a release needs the barrier, but this version of the call has no flag to leave it out.
    fill(native.writeValue,
         wide ? CU_STREAM_MEM_OP_WRITE_VALUE_64 : CU_STREAM_MEM_OP_WRITE_VALUE_32,
         CU_STREAM_WRITE_VALUE_DEFAULT);
  } else {
    fill(native.waitValue, wide ? CU_STREAM_MEM_OP_WAIT_VALUE_64 : CU_STREAM_MEM_OP_WAIT_VALUE_32,
         op.kind == Kind::AwaitAtLeast32 ? CU_STREAM_WAIT_VALUE_GEQ : CU_STREAM_WAIT_VALUE_EQ);
  }
  return native;
}

class GpuDevice : public Device {
 public:
  explicit GpuDevice(int ordinal) : device_(ordinal) {
    const ContextScope scope(device_);
    loadKernels();
  }

  int smCount() override { return device_.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT); }
  std::shared_ptr<void> makeStream() override { return fsdp::makeStream(device_); }
  std::unique_ptr<Event> makeEvent() override { return std::make_unique<GpuEvent>(device_); }

  uint64_t captureOf(StreamHandle stream) override {
    const ContextScope scope(device_);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    FSDP_CU(cuStreamGetCaptureInfo, native(stream), &status, &id, nullptr, nullptr, nullptr,
            nullptr);
    return status == CU_STREAM_CAPTURE_STATUS_NONE ? 0 : id + 1;
  }

  std::shared_ptr<uint32_t> makeHostWords(size_t count) override {
    const ContextScope scope(device_);
    void* memory = nullptr;
    FSDP_CU(cuMemHostAlloc, &memory, count * sizeof(uint32_t),
            CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
    std::fill_n(static_cast<uint32_t*>(memory), count, 0);
    return {static_cast<uint32_t*>(memory), [device = device_](uint32_t* words) {
              const ContextScope freeing(device);
              driver().cuMemFreeHost(words);
            }};
  }

  std::byte* allocate(size_t bytes, StreamHandle stream) override {
    const ContextScope scope(device_);
    CUdeviceptr address = 0;
    FSDP_CU(cuMemAllocAsync, &address, bytes, native(stream));
    return fromDevicePointer(address);
  }

  void free(std::byte* data, StreamHandle stream) noexcept override {
    const ContextScope scope(device_);
    driver().cuMemFreeAsync(devicePointer(data), native(stream));
  }

  void upload(std::byte* to, const void* from, size_t bytes, StreamHandle stream) override {
    const ContextScope scope(device_);
    launchUpload(to, from, bytes, native(stream));
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes, StreamHandle stream) override {
    const ContextScope scope(device_);
    FSDP_CU(cuMemcpyDtoDAsync, devicePointer(to), devicePointer(from), bytes, native(stream));
  }

  void perform(std::span<const MemoryOp> batch, StreamHandle stream) override {
    std::vector<CUstreamBatchMemOpParams> ops(batch.size());
    std::ranges::transform(batch, ops.begin(), translate);
    const ContextScope scope(device_);
    FSDP_CU(cuStreamBatchMemOp, native(stream), static_cast<unsigned>(ops.size()), ops.data(), 0);
  }

  void launch(const KernelArguments& arguments, int blocks, StreamHandle stream) override {
    const ContextScope scope(device_);
    launchKernel(arguments, blocks, native(stream));
  }

 private:
  DeviceContext device_;
};

}  // namespace

std::unique_ptr<Device> openGpuDevice(int ordinal) {
  return std::make_unique<GpuDevice>(ordinal);
}

}  // namespace fsdp
