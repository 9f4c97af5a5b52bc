// A GPU made of threads: asynchronous streams and events with CUDA's semantics, which move real
// bytes and run the real kernel. One object stands for one rank's device; any thread may call it.
#pragma once

#include <deque>
#include <map>

#include "coalescing/cuda/device.hpp"
#include "tests/coalescing/cuda/simulated_queue.hpp"

namespace fsdp::test {

enum class Queues : uint8_t {
  PerStream,
  Shared,  // all streams feed one in-order queue, as with CUDA_DEVICE_MAX_CONNECTIONS=1
};

class SimulatedDevice : public Device {
 public:
  struct Settings {
    Queues queues = Queues::PerStream;
    uint32_t seed = 1;
    int smCount = 8;
    // Devices that share one take turns. That hides races from TSan, so it is only for tests in
    // which a failure makes the outputs undefined.
    std::mutex* baton = nullptr;
  };
  // Of the work enqueued so far.
  struct Counts {
    int wholeKernels = 0;  // those that greet and wait for peers
    int moveKernels = 0;   // those of the copy-engine form
    int mostBlocks = 0;
    int copies = 0;
    int memoryOpBatches = 0;
    int allocations = 0;
    int frees = 0;
    size_t uploadedBytes = 0;
  };

  explicit SimulatedDevice(const Settings& settings) : settings_(settings), seed_(settings.seed) {}
  ~SimulatedDevice() override;

  int smCount() override { return settings_.smCount; }
  std::shared_ptr<void> makeStream() override;
  std::unique_ptr<Event> makeEvent() override;
  uint64_t captureOf(StreamHandle stream) override;
  std::shared_ptr<uint32_t> makeHostWords(size_t count) override;
  std::byte* allocate(size_t bytes, StreamHandle stream) override;
  void free(std::byte* data, StreamHandle stream) noexcept override;
  void upload(std::byte* to, const void* from, size_t bytes, StreamHandle stream) override;
  void copy(std::byte* to, const std::byte* from, size_t bytes, StreamHandle stream) override;
  void perform(std::span<const MemoryOp> batch, StreamHandle stream) override;
  void launch(const KernelArguments& arguments, int blocks, StreamHandle stream) override;

  // What `enqueue` puts on the stream does not run. The result puts it on any stream, any time.
  using Graph = std::function<void(StreamHandle)>;
  Graph capture(StreamHandle stream, const std::function<void()>& enqueue);
  void addToGraph(StreamHandle stream, Graph node);

  // The program's own work.
  void run(StreamHandle stream, std::function<void()> work);
  // Passed when the stream's work so far is done.
  std::shared_ptr<Marker> mark(StreamHandle stream);
  std::vector<std::shared_ptr<Marker>> markAllStreams();
  // Holds the stream's later work until the marker is passed.
  void block(StreamHandle stream, std::shared_ptr<const Marker> marker);
  // Waits on the host until the work so far has run, or has been dropped after a fault.
  void synchronize();

  Counts counts() const;
  int wholeKernelsEnded() const { return wholeKernelsEnded_.load(std::memory_order_relaxed); }
  Fault& fault() { return fault_; }
  // Throws Unavailable if the device has faulted.
  void check() const;
  // Later launches throw Unavailable, but the device goes on.
  void refuseLaunches() { refusesLaunches_ = true; }

 private:
  struct Allocation {
    std::shared_ptr<void> memory;
    size_t bytes;
  };

  void push(StreamHandle stream, Queue::Operation operation);

  const Settings settings_;
  Fault fault_;
  std::atomic<bool> refusesLaunches_{false};
  // Relaxed, so that it hides no race from TSan.
  std::atomic<int> wholeKernelsEnded_{0};
  // Only the host's threads take this.
  mutable std::mutex mutex_;
  uint32_t seed_;
  Counts counts_;
  std::map<std::byte*, Allocation> allocations_;
  StreamHandle capturing_ = nullptr;
  uint64_t captures_ = 0;
  std::vector<Graph> nodes_;
  std::deque<Queue> queues_;
  std::deque<Queue*> streams_;
};

}  // namespace fsdp::test
