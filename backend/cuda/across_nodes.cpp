// What the CUDA engine adds for a group that spans nodes.
#include "backend/cuda/engine.hpp"
#include "backend/cuda/gpu.hpp"
#include "backend/cuda/nccl_rail.hpp"
#include "coalescing/network/device_network.hpp"

namespace fsdp {
namespace {

// Four of the shortest legs. A rank's tensors grow with the group, to 7 MB each at 16,384 ranks.
constexpr int64_t kNetworkTestElements = 101;

}  // namespace

// One ring over NVLink beats two levels. The sign errs towards NCCL, so an option overrules it.
void CudaEngine::requireNoFabric() const {
  if (spansNodes() && group_.settings.path != PathChoice::Network && hasFabric(device_.index())) {
    throw Unavailable("NVLink may join the nodes, as the GPU can share memory over a fabric");
  }
}

size_t CudaEngine::openNetwork() {
  Device& device = gpuAt(device_.index()).device;
  // NCCL's kernels wait for peers beside ours, so both should fit at once.
  channel().setSmLimit(std::min(group_.settings.smLimit, device.smCount() / 2));

  const Layout layout = learnLayout(*stock_, device_, node_.index, node_.count);
  auto rail = std::make_shared<NcclRail>(group_, stock_, device_, layout, rendezvous_.patience());
  {
    const std::lock_guard lock(railMutex_);
    rail_ = std::move(rail);
  }
  rendezvous_.decide([&] {
    network_ = std::make_shared<DeviceNetwork>(device, channel(), *rail_, layout);
    return std::string();
  });
  network_->connect();
  // Rails differ in how long they take to connect, which the self-test's timeout must not count.
  meetInNccl();
  queue_.currentStream().synchronize();
  return network_->stagingBytes();
}

std::string CudaEngine::testNetwork() {
  network_->setShortestLegs(true);
  std::string fault = testWith(kNetworkTestElements);
  network_->setShortestLegs(false);
  return fault;
}

std::optional<std::string> CudaEngine::whyNotAcrossNodes(const Request& request) const {
  if (request.collective != Collective::ReduceScatter) return std::nullopt;
  // NCCL's MIN and MAX drop NaN, and it lacks some integer types. The stock path makes up for that.
  const auto holdsIntegers = [](const Item& item) {
    return at::isIntegralType(item.shard.scalar_type(), /*includeBool=*/true);
  };
  if (request.reduction() < Reduction::Min && std::ranges::none_of(request.items, holdsIntegers)) {
    return std::nullopt;
  }
  return "across nodes, only sums and averages of floats are ours on CUDA";
}

std::string CudaEngine::whyCutOff() {
  if (const std::lock_guard lock(railMutex_); !rail_ || !rail_->hasFailed()) return {};
  group_.health->loseConnection({}, "NCCL failed between nodes");
  return group_.health->failure();
}

void CudaEngine::abortRail() {
  const std::lock_guard lock(railMutex_);
  if (rail_) rail_->abort();
}

void CudaEngine::closeNetwork() {
  network_.reset();
  // An opening that broke off may have left collectives that no peer will join.
  if (!carriesUserCalls_ || hasFailed()) abortRail();
  std::shared_ptr<NcclRail> closing;  // outlives the lock, as it may wait for the device
  const std::lock_guard lock(railMutex_);
  closing.swap(rail_);
}

}  // namespace fsdp
