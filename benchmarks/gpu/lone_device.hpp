// A GPU on which one rank can repeat a call without its peers, so that its own work can be timed.
// The peers' headers and flags from their last two calls are still in its inbox. Given those calls'
// numbers again, it does all its waits, and each passes at once.
#pragma once

#include "coalescing/cuda/gpu_device.hpp"

namespace fsdp::bench {

class LoneDevice : public Device {
 public:
  void peersStopAfter(uint32_t call) { lastSharedCall_ = call; }

  int smCount() override { return gpu_->smCount(); }
  // One for all of the channel's, as ranks that came to share a hardware queue would deadlock.
  std::shared_ptr<void> makeStream() override { return sideStream_; }
  std::unique_ptr<Event> makeEvent() override { return gpu_->makeEvent(); }
  std::shared_ptr<uint32_t> makeHostWords(size_t count) override {
    return gpu_->makeHostWords(count);
  }
  std::byte* allocate(size_t bytes, StreamHandle stream) override {
    return gpu_->allocate(bytes, stream);
  }
  void free(std::byte* data, StreamHandle stream) noexcept override { gpu_->free(data, stream); }
  void upload(std::byte* to, const void* from, size_t bytes, StreamHandle stream) override {
    gpu_->upload(to, from, bytes, stream);
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes, StreamHandle stream) override {
    gpu_->copy(to, from, bytes, stream);
  }

  void perform(std::span<const MemoryOp> batch, StreamHandle stream) override {
    std::vector ops(batch.begin(), batch.end());
    for (MemoryOp& op : ops) {
      if (op.kind == MemoryOp::Kind::AwaitEqual32) op.value = sharedCallLike(op.value);
    }
    gpu_->perform(ops, stream);
  }

  void launch(const KernelArguments& arguments, int blocks, StreamHandle stream) override {
    KernelArguments repeated = arguments;
    repeated.call = sharedCallLike(arguments.call);
    gpu_->launch(repeated, blocks, stream);
    ++launches;
  }

 private:
  uint32_t sharedCallLike(uint64_t call) const {
    if (call <= lastSharedCall_) return static_cast<uint32_t>(call);
    return static_cast<uint32_t>(lastSharedCall_ - (call - lastSharedCall_) % kHeaderSlots);
  }

  std::unique_ptr<Device> gpu_ = openGpuDevice(0);
  std::shared_ptr<void> sideStream_ = gpu_->makeStream();
  uint32_t lastSharedCall_ = UINT32_MAX;

 public:
  const std::shared_ptr<void> callStream = gpu_->makeStream();
  uint64_t launches = 0;
};

}  // namespace fsdp::bench
