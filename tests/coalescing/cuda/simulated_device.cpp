#include "tests/coalescing/cuda/simulated_device.hpp"

#include <algorithm>
#include <utility>

#include "symm_mem/error.hpp"
#include "tests/coalescing/cuda/simulated_grid.hpp"

namespace fsdp::test {
namespace {

using Kind = MemoryOp::Kind;

// The driver's limit for cuStreamBatchMemOp.
constexpr size_t kLongestBatch = 255;

void require(bool holds, const char* rule) {
  if (!holds) throw Unavailable(concat("invalid argument: ", rule));
}

bool isAligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

Queue& queueOf(StreamHandle stream) {
  return **static_cast<Queue**>(stream);
}

class SimulatedEvent : public Event {
 public:
  explicit SimulatedEvent(SimulatedDevice& device) : device_(device) {}

  void record(StreamHandle stream) override {
    require(device_.captureOf(stream) == 0, "a graph keeps its own events");
    auto marker = device_.mark(stream);
    const std::lock_guard lock(mutex_);
    latest_ = std::move(marker);
  }
  void block(StreamHandle stream) override {
    require(device_.captureOf(stream) == 0, "a graph keeps its own events");
    if (auto marker = latest()) device_.block(stream, std::move(marker));
  }
  void recordInGraph(StreamHandle stream) override {
    device_.addToGraph(stream, [this](StreamHandle replaying) { record(replaying); });
  }
  void blockInGraph(StreamHandle stream) override {
    device_.addToGraph(stream, [this](StreamHandle replaying) { block(replaying); });
  }
  bool happened() override {
    const auto marker = latest();
    return !marker || marker->passed();
  }

 private:
  std::shared_ptr<Marker> latest() {
    device_.check();
    const std::lock_guard lock(mutex_);
    return latest_;
  }

  SimulatedDevice& device_;
  std::mutex mutex_;
  std::shared_ptr<Marker> latest_;
};

void apply(const MemoryOp& op, Worker& worker) {
  auto* narrow = static_cast<uint32_t*>(op.address);
  auto* wide = static_cast<uint64_t*>(op.address);
  const auto low = static_cast<uint32_t>(op.value);
  const char* what = "a stream's wait for a value";
  switch (op.kind) {
    case Kind::Write32:
      return storeAndWake(narrow, low, __ATOMIC_RELAXED);
    case Kind::Write64:
      return storeAndWake(wide, op.value, __ATOMIC_RELAXED);
    case Kind::Release32:
      return storeAndWake(narrow, low, __ATOMIC_RELEASE);
    case Kind::AwaitEqual32:
      return worker.await(
          narrow, [&](uint32_t seen) { return seen == low; }, what);
    case Kind::AwaitEqual64:
      return worker.await(
          wide, [&](uint64_t seen) { return seen == op.value; }, what);
    case Kind::AwaitAtLeast32:
      return worker.await(
          narrow, [&](uint32_t seen) { return static_cast<int32_t>(seen - low) >= 0; }, what);
  }
}

}  // namespace

SimulatedDevice::~SimulatedDevice() {
  fault_.raise("the device was destroyed");  // ends any wait that a failed test left behind
  queues_.clear();
}

void SimulatedDevice::check() const {
  if (fault_.raised()) throw Unavailable(fault_.cause());
}

void SimulatedDevice::push(StreamHandle stream, Queue::Operation operation) {
  check();
  if (captureOf(stream) != 0) {
    return addToGraph(stream, [this, operation = std::move(operation)](StreamHandle replaying) {
      push(replaying, operation);
    });
  }
  queueOf(stream).push([this, operation = std::move(operation)](Worker& worker) {
    if (!fault_.raised()) operation(worker);
  });
}

std::shared_ptr<void> SimulatedDevice::makeStream() {
  check();
  const std::lock_guard lock(mutex_);
  if (queues_.empty() || settings_.queues == Queues::PerStream) {
    seed_ = seed_ * 2'654'435'761U + 1;
    queues_.emplace_back(fault_, seed_, settings_.baton);
  }
  // The queue stays with the device, since a destroyed stream still finishes its work.
  return {&streams_.emplace_back(&queues_.back()), [](void*) {}};
}

std::unique_ptr<Event> SimulatedDevice::makeEvent() {
  check();
  return std::make_unique<SimulatedEvent>(*this);
}

uint64_t SimulatedDevice::captureOf(StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  return stream == capturing_ ? captures_ : 0;
}

SimulatedDevice::Graph SimulatedDevice::capture(StreamHandle stream,
                                                const std::function<void()>& enqueue) {
  std::unique_lock lock(mutex_);
  capturing_ = stream;
  ++captures_;
  lock.unlock();
  enqueue();
  lock.lock();
  capturing_ = nullptr;
  return [nodes = std::exchange(nodes_, {})](StreamHandle replaying) {
    for (const Graph& node : nodes) node(replaying);
  };
}

void SimulatedDevice::addToGraph(StreamHandle stream, Graph node) {
  const std::lock_guard lock(mutex_);
  require(stream == capturing_, "the stream is being captured");
  nodes_.push_back(std::move(node));
}

std::shared_ptr<uint32_t> SimulatedDevice::makeHostWords(size_t count) {
  check();
  return {static_cast<uint32_t*>(calloc(count, sizeof(uint32_t))), std::free};
}

std::byte* SimulatedDevice::allocate(size_t bytes, StreamHandle stream) {
  const std::shared_ptr<void> memory(malloc(bytes), std::free);
  // In stream order, so that it also wipes out what another stream wrote too early.
  run(stream, [memory, bytes] { poison(memory.get(), bytes); });
  auto* data = static_cast<std::byte*>(memory.get());
  const std::lock_guard lock(mutex_);
  ++counts_.allocations;
  allocations_[data] = {memory, bytes};
  return data;
}

void SimulatedDevice::free(std::byte* data, StreamHandle stream) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = allocations_.find(data);
  if (found == allocations_.end()) return fault_.raise("a free of memory that is not allocated");
  ++counts_.frees;
  queueOf(stream).push(
      [freed = std::move(found->second)](Worker&) { poison(freed.memory.get(), freed.bytes); });
  allocations_.erase(found);
}

void SimulatedDevice::upload(std::byte* to, const void* from, size_t bytes, StreamHandle stream) {
  require(isAligned(to, 8) && bytes % 8 == 0, "an upload is of whole words");
  if (bytes == 0) return;
  const auto* first = static_cast<const std::byte*>(from);
  run(stream,
      [to, image = std::vector(first, first + bytes)] { memcpy(to, image.data(), image.size()); });
  const std::lock_guard lock(mutex_);
  counts_.uploadedBytes += bytes;
}

void SimulatedDevice::copy(std::byte* to, const std::byte* from, size_t bytes,
                           StreamHandle stream) {
  run(stream, [=] { memcpy(to, from, bytes); });
  const std::lock_guard lock(mutex_);
  ++counts_.copies;
}

void SimulatedDevice::perform(std::span<const MemoryOp> batch, StreamHandle stream) {
  require(!batch.empty() && batch.size() <= kLongestBatch, "a batch has 1 to 255 operations");
  for (const MemoryOp& op : batch) {
    const bool wide = op.kind == Kind::Write64 || op.kind == Kind::AwaitEqual64;
    require(isAligned(op.address, wide ? 8 : 4), "a memory operation is aligned");
  }
  push(stream, [this, ops = std::vector(batch.begin(), batch.end())](Worker& worker) {
    for (const MemoryOp& op : ops) {
      if (fault_.raised()) return;
      apply(op, worker);
      if (worker.draw() % 4 == 0) worker.dawdle();
    }
  });
  const std::lock_guard lock(mutex_);
  ++counts_.memoryOpBatches;
}

void SimulatedDevice::launch(const KernelArguments& arguments, int blocks, StreamHandle stream) {
  if (refusesLaunches_) throw Unavailable("the launch was refused");
  require(blocks >= 1 && blocks <= std::min(settings_.smCount, kBlockThreads),
          "all of a kernel's blocks must run at once");
  push(stream, [this, arguments, blocks](Worker& worker) {
    runGrid(arguments, blocks, worker, fault_, settings_.baton);
    if (arguments.wholeBatch) wholeKernelsEnded_.fetch_add(1, std::memory_order_relaxed);
  });
  const std::lock_guard lock(mutex_);
  ++(arguments.wholeBatch ? counts_.wholeKernels : counts_.moveKernels);
  counts_.mostBlocks = std::max(counts_.mostBlocks, blocks);
}

void SimulatedDevice::run(StreamHandle stream, std::function<void()> work) {
  push(stream, [work = std::move(work)](Worker&) { work(); });
}

std::shared_ptr<Marker> SimulatedDevice::mark(StreamHandle stream) {
  auto marker = std::make_shared<Marker>();
  push(stream, [marker](Worker&) { marker->pass(); });
  return marker;
}

std::vector<std::shared_ptr<Marker>> SimulatedDevice::markAllStreams() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Marker>> markers;
  for (Queue& queue : queues_) {
    queue.push(
        [marker = markers.emplace_back(std::make_shared<Marker>())](Worker&) { marker->pass(); });
  }
  return markers;
}

void SimulatedDevice::block(StreamHandle stream, std::shared_ptr<const Marker> marker) {
  push(stream, [marker = std::move(marker)](Worker& worker) { marker->await(worker); });
}

void SimulatedDevice::synchronize() {
  for (const auto& marker : markAllStreams()) {
    if (!marker->awaitOnHost()) fault_.raise("a stream never finished");
  }
}

SimulatedDevice::Counts SimulatedDevice::counts() const {
  const std::lock_guard lock(mutex_);
  return counts_;
}

}  // namespace fsdp::test
