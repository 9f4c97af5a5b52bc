// How a group is made, split, configured and ended.
#include "backend/process_group.hpp"

namespace fsdp {

ProcessGroupFSDP::ProcessGroupFSDP(StorePtr store, BackendPtr gloo, BackendPtr nccl,
                                   const fsdp::Options& options, Splitter splitter)
    : Backend(gloo->getRank(), gloo->getSize()),
      gloo_(std::move(gloo)),
      nccl_(std::move(nccl)),
      splitter_(std::move(splitter)),
      group_(std::move(store), gloo_, options),
      options_(options),
      hostEngine_(makeHostEngine(group_, gloo_)) {
  group_.health->setTimeout(options.timeout);
  hostEngine_->setTimeout(options.timeout);
  init();
}

void ProcessGroupFSDP::checkNotForked() const {
  TORCH_CHECK_WITH(DistBackendError, !origin_.isInherited(),
                   "fsdp: this process was forked from rank ", rank_,
                   ", and cannot use its group. Call it from the rank's own process, not from a "
                   "data loader's worker");
}

c10d::Backend& ProcessGroupFSDP::stockFor(at::Device device) const {
  checkNotForked();
  TORCH_CHECK_WITH(DistBackendError, !device.is_cuda() || nccl_,
                   "fsdp: this group has no NCCL, as PyTorch found no GPU or was built without it");
  return device.is_cuda() ? *nccl_ : *gloo_;
}

Engine& ProcessGroupFSDP::engineFor(at::Device device) {
  checkNotForked();
  if (!device.is_cuda()) return *hostEngine_;
  const std::lock_guard lock(mutex_);
  if (!cudaEngine_) {
    stockFor(device);
    TORCH_CHECK_WITH(DistBackendError, !destroyed_, "fsdp: the group has been destroyed");
    cudaEngine_ = std::make_unique<CudaEngine>(group_, nccl_, device);
    cudaEngine_->setTimeout(options_.timeout);
  }
  TORCH_CHECK_VALUE(cudaEngine_->device() == device, "fsdp: rank ", rank_,
                    " has used this group on ", cudaEngine_->device(),
                    ", but now passes a tensor on ", device, ". A rank has one GPU in each group");
  return *cudaEngine_;
}

void ProcessGroupFSDP::shareStaging(ProcessGroupFSDP& other, at::Device device) {
  if (!device.is_cuda()) return;
  static_cast<CudaEngine&>(engineFor(device))
      .shareStaging(static_cast<CudaEngine&>(other.engineFor(device)));
}

CudaEngine* ProcessGroupFSDP::cudaEngineIfAny() {
  const std::lock_guard lock(mutex_);
  return cudaEngine_.get();
}

template <class Visit>
void ProcessGroupFSDP::forEachEngine(Visit visit) {
  visit(*hostEngine_);
  if (Engine* cuda = cudaEngineIfAny()) visit(*cuda);
}

template <class Visit>
void ProcessGroupFSDP::forEachStock(Visit visit) {
  visit(*gloo_);
  if (nccl_) visit(*nccl_);
}

const Report& ProcessGroupFSDP::report() {
  if (Engine* cuda = cudaEngineIfAny()) cuda->drain();
  return group_.report;
}

BackendPtr ProcessGroupFSDP::split(const StorePtr& store, const std::vector<int>& ranks,
                                   const c10::intrusive_ptr<Backend::Options>& options) {
  if (std::ranges::find(ranks, rank_) == ranks.end()) return nullptr;
  std::unique_lock lock(mutex_);
  if (std::exchange(latestSplitStore_, nullptr) == store) return latestSplit_.lock();
  lock.unlock();
  BackendPtr child = splitter_(*this, store, ranks, options);
  lock.lock();
  latestSplitStore_ = store;
  latestSplit_ = c10::weak_intrusive_ptr<Backend>(child);
  return child;
}

c10::intrusive_ptr<c10d::Backend::Options> ProcessGroupFSDP::getBackendOptions() {
  const std::lock_guard lock(mutex_);
  return options_.clone();
}

void ProcessGroupFSDP::setGroupUid(const std::string& name) {
  Backend::setGroupUid(name);
  forEachStock([&](Backend& stock) { stock.setGroupUid(name); });
}

void ProcessGroupFSDP::eagerConnectSingleDevice(at::Device device) {
  if (!device.is_cuda()) return;
  Backend& nccl = stockFor(device);
  nccl.setGroupDesc(getGroupDesc());
  nccl.setBoundDeviceId(device);
  nccl.eagerConnectSingleDevice(device);
}

void ProcessGroupFSDP::setTimeout(std::chrono::milliseconds timeout) {
  {
    const std::lock_guard lock(mutex_);
    options_.timeout = timeout;
  }
  tracer_.setTimeout(timeout);
  group_.health->setTimeout(timeout);
  activations_.setTimeout(timeout);
  forEachEngine([&](Engine& engine) { engine.setTimeout(timeout); });
  forEachStock([&](Backend& stock) { stock.setTimeout(timeout); });
}

void ProcessGroupFSDP::waitForPendingWorks() {
  if (origin_.isInherited()) return;
  forEachEngine([](Engine& engine) { engine.drain(); });
  if (nccl_) nccl_->waitForPendingWorks();
}

void ProcessGroupFSDP::enableCollectivesTiming() {
  forEachStock([](Backend& stock) { stock.enableCollectivesTiming(); });
}

bool ProcessGroupFSDP::hasFailed() {
  bool failed = false;
  forEachEngine([&](Engine& engine) { failed |= engine.hasFailed(); });
  return failed;
}

c10d::ErrorType ProcessGroupFSDP::getError() {
  if (hasFailed()) return c10d::ErrorType::COMM_ERROR;
  return nccl_ ? nccl_->getError() : c10d::ErrorType::SUCCESS;
}

void ProcessGroupFSDP::abort() {
  if (origin_.isInherited()) return;
  // First, since it ends the process for any failure but its own abort.
  if (Engine* cuda = cudaEngineIfAny()) cuda->abort();
  hostEngine_->abort();
  group_.health->fail(c10::str("rank ", rank_, " aborted the group"));
  forEachStock([](Backend& stock) { stock.abort(); });
}

void ProcessGroupFSDP::shutdown() {
  if (origin_.isInherited()) return;
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(destroyed_, true)) return;
  }
  activations_.shutdown();
  forEachEngine([](Engine& engine) { engine.shutdown(); });
  tracer_.end();
  forEachStock([](Backend& stock) { stock.shutdown(); });
}

}  // namespace fsdp
