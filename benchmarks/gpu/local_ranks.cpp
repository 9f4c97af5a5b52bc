// The module local_ranks: a group whose ranks are threads on one GPU, on the product's executor.
// It runs one call on all ranks, for its values, and then on rank 0 alone, for its time.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <future>

#include "benchmarks/gpu/lone_device.hpp"
#include "coalescing/cuda/channel.hpp"
#include "symm_mem/cuda/gpu_memory.hpp"
#include "symm_mem/cuda/vmm_provider.hpp"
#include "symm_mem/memfd_provider.hpp"
#include "tests/support/memory_store.hpp"

namespace fsdp::bench {
namespace {

using Addresses = std::vector<uintptr_t>;

template <class Pointer>
Pointer toPointer(uintptr_t address) {
  return reinterpret_cast<Pointer>(address);  // NOLINT(performance-no-int-to-ptr): from Python
}

// Made once and side by side, so that each has a hardware queue of its own.
LoneDevice::Streams streamsOf(int rank, int size) {
  static auto& streams = *new std::vector<LoneDevice::Streams>;
  const auto gpu = openGpuDevice(0);
  while (std::ssize(streams) < size) streams.push_back({gpu->makeStream(), gpu->makeStream()});
  return streams[rank];
}

MemoryDriver& gpuMemory() {
  // This benchmark captures no graph.
  static auto* driver = openGpuMemory(0, [](const auto& work) { work(); }).release();
  return *driver;
}

struct Rank {
  Rank(const std::shared_ptr<KeyValueStore>& store, int index, int size)
      : rendezvous(store, index, size, patience), device(streamsOf(index, size)) {
    patience->timeout = std::chrono::seconds(3);
  }

  std::shared_ptr<Patience> patience = std::make_shared<Patience>();
  Rendezvous rendezvous;
  LoneDevice device;
  VmmProvider provider{gpuMemory()};
  Pool pool{provider};
  MemfdProvider hostMemory;
  Call call;
  Route route = Route::Staged;
  std::unique_ptr<DeviceChannel> channel;
};

class LocalRanks {
 public:
  LocalRanks(int size, size_t stagingBytes, std::optional<size_t> copyEngineBytes) {
    const auto store = std::make_shared<test::MemoryStore>();
    for (int index = 0; index < size; ++index) ranks_.emplace_back(store, index, size);
    DeviceSettings settings{{stagingBytes}};
    settings.copyEngineBytes = copyEngineBytes.value_or(settings.copyEngineBytes);
    onEveryRank([&](Rank& rank, size_t /*index*/) {
      rank.channel =
          DeviceChannel::open(rank.rendezvous, rank.pool, rank.hostMemory, rank.device, settings);
      // All ranks' kernels must fit on the card side by side.
      rank.channel->setSmLimit(rank.device.smCount() / size);
    });
  }

  uintptr_t allocate(size_t rank, size_t bytes) {
    return reinterpret_cast<uintptr_t>(ranks_.at(rank).pool.allocate(bytes, SIZE_MAX));
  }

  void pair(const std::vector<Addresses>& byRank, const std::vector<size_t>& bytes) {
    onEveryRank([&](Rank& rank, size_t index) {
      std::vector<PeerPools::Buffer> buffers;
      for (const uintptr_t address : byRank.at(index)) {
        buffers.emplace_back(toPointer<std::byte*>(address), bytes.at(buffers.size()));
      }
      rank.channel->pair(buffers);
    });
  }

  // The full tensors are bf16. A reduce-scatter averages them into fp32 shards.
  void describe(bool gathers, const std::vector<uint64_t>& counts,
                const std::vector<Addresses>& shardsAndFulls) {
    CallShape shape;
    shape.collective = gathers ? Collective::AllGather : Collective::ReduceScatter;
    shape.reduction = gathers ? Reduction::Sum : Reduction::Avg;
    shape.name = "benchmark";
    for (const uint64_t count : counts) {
      Segment& segment = shape.segments.emplace_back();
      segment.shardType = gathers ? Scalar::BF16 : Scalar::F32;
      segment.fullType = Scalar::BF16;
      segment.extent = count;
      segment.chunk = (count + ranks_.size() - 1) / ranks_.size();
    }
    for (size_t index = 0; index < ranks_.size(); ++index) {
      Call& call = ranks_[index].call = {};
      call.shape = shape;
      call.scales.resize(counts.size());
      for (const uintptr_t address : shardsAndFulls.at(index)) {
        call.buffers.push_back(toPointer<std::byte*>(address));
      }
    }
  }

  // Returns whether the call was direct.
  bool runTogether() {
    onEveryRank([](Rank& rank, size_t /*index*/) {
      for (int call = 0; call < kHeaderSlots; ++call) {
        rank.channel->enqueue(rank.call, rank.device.callStream(),
                              [&rank](const Outcome& outcome) { rank.route = outcome.route; });
      }
      rank.channel->drain();
      rank.channel->board().throwIfFailed();
    });
    ranks_[0].device.peersStopAfter(kHeaderSlots);
    return ranks_[0].route != Route::Staged;
  }

  // Returns how many kernels it launched.
  uint64_t enqueueAlone(uintptr_t stream, int smLimit) {
    Rank& rank = ranks_[0];
    rank.channel->setSmLimit(smLimit);
    const uint64_t before = rank.device.launches();
    rank.channel->enqueue(rank.call, toPointer<StreamHandle>(stream), [](const Outcome&) {});
    return rank.device.launches() - before;
  }

 private:
  template <class Work>
  void onEveryRank(Work work) {
    std::vector<std::future<void>> running;
    running.reserve(ranks_.size());
    for (Rank& rank : ranks_) {
      running.push_back(std::async(std::launch::async, work, std::ref(rank), running.size()));
    }
    for (auto& result : running) result.get();
  }

  std::deque<Rank> ranks_;
};

}  // namespace
}  // namespace fsdp::bench

PYBIND11_MODULE(local_ranks, module) {
  using fsdp::bench::LocalRanks;
  pybind11::class_<LocalRanks>(module, "LocalRanks")
      .def(pybind11::init<int, size_t, std::optional<size_t>>())
      .def("allocate", &LocalRanks::allocate)
      .def("pair", &LocalRanks::pair)
      .def("describe", &LocalRanks::describe)
      .def("run_together", &LocalRanks::runTogether)
      .def("enqueue_alone", &LocalRanks::enqueueAlone);
}
