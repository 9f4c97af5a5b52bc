#include "backend/activations/host_keeper.hpp"

namespace fsdp::activations {
namespace {

// A budget is spent within this part of a lap, so that its last copy is done before backward.
constexpr double kBudgetSpread = 0.75;

}  // namespace

class HostKeeper::HostParcel final : public Parcel {
 public:
  HostParcel(std::span<const StashPtr> stashes, std::shared_ptr<Usage> usage, HostPool::Lease lease)
      : Parcel(stashes, /*rows=*/1, std::move(usage)),
        stream(stashes[0]->stream()),
        lease(std::move(lease)) {}
  ~HostParcel() override {
    if (leaving.defined()) ignoringDeadDriver([&] { left.blockStream(stream); });
  }

  const c10::Stream stream;
  const HostPool::Lease lease;
  at::Tensor leaving;
  Marker left;

 private:
  void copyTo(const at::Tensor& table, c10::Stream copies) override {
    left.blockStream(copies);
    lease.read(table);
  }
};

double HostKeeper::hiddenShare() {
  const std::lock_guard lock(mutex_);
  return std::min(pace_.share(), 1.0);
}

double HostKeeper::share() const {
  if (!budget_) return pace_.share();
  const double spread = kBudgetSpread * static_cast<double>(latestLapBytes_);
  const auto budget = static_cast<double>(*budget_);
  return std::max(pace_.share(), budget < spread ? budget / spread : 1.0);
}

void HostKeeper::onLapStart(at::Device device) {
  onLapEnd();
  releaseUpTo(std::numeric_limits<int64_t>::max());
  pace_.startLap(device, progress_);
  lapStart_ = linkFreeAt_ = progress_;
  outOfMemory_ = false;
}

void HostKeeper::onLapEnd() {
  if (progress_ > lapStart_) latestLapBytes_ = progress_ - std::exchange(lapStart_, progress_);
  pace_.markLap(progress_);
  pace_.endLap();
  bundle_.clear();
  bundleBytes_ = 0;
}

void HostKeeper::onSave() {
  releaseUpTo(progress_);
  sendWaiting(Visit::Due);
}

void HostKeeper::onEnd(bool /*patient*/) {
  sendWaiting(Visit::All);
  sendBundle(Guard::Source);
  pace_.markLap(progress_);
  onTidy();
}

void HostKeeper::onTidy() {
  std::erase_if(departures_, [](const auto& departure) {
    const auto parcel = departure.second.lock();
    if (!parcel) return true;
    if (!parcel->left.passed()) return false;
    parcel->leaving.reset();
    parcel->releaseSources();
    return true;
  });
}

void HostKeeper::releaseUpTo(int64_t progress) {
  while (!departures_.empty() && departures_.begin()->first <= progress) {
    if (const auto parcel = departures_.extract(departures_.begin()).mapped().lock()) {
      pace_.wait(parcel->stream, parcel->left);
      parcel->leaving.reset();
      parcel->releaseSources();
    }
  }
}

void HostKeeper::sendWaiting(Visit visit) {
  visitWaiting(visit, [&](const StashPtr& stash) {
    // One copy may queue behind another, so that the link does not idle between saves.
    if (!budget_ && linkFreeAt_ > progress_ + reach() / 2) return Verdict::Stop;
    if (!stash->isSettled()) return Verdict::Skip;
    add(stash, Guard::Source);
    return Verdict::Taken;
  });
}

// No later call may come to free these in stream order, so the allocator is best while the copies
// keep up with the host. When they do not, it would hold every tensor of the forward pass.
void HostKeeper::onScatter(const std::vector<StashPtr>& stashes) {
  sendBundle(Guard::Source);
  releaseUpTo(progress_);
  const Guard guard = latestCopy_.passed() ? Guard::Allocator : Guard::Clone;
  for (const StashPtr& stash : stashes) {
    stash->digest = stash->takeDigest();
    add(stash, guard);
  }
  sendBundle(guard);
}

void HostKeeper::add(const StashPtr& stash, Guard guard) {
  if (outOfMemory_ || !budgetAllows(bundleBytes_ + stash->size())) return;
  if (stash->size() >= kSmallBytes) return send({&stash, 1}, guard);
  if (bundleStream_ != stash->stream()) sendBundle(guard);
  bundleStream_ = stash->stream();
  bundle_.push_back(stash);
  bundleBytes_ += stash->size();
  if (bundleBytes_ >= kBundleBytes) sendBundle(guard);
}

void HostKeeper::sendBundle(Guard guard) {
  std::vector<StashPtr> stashes;
  for (const auto& member : std::exchange(bundle_, {})) {
    if (StashPtr stash = member.lock()) stashes.push_back(std::move(stash));
  }
  bundleBytes_ = 0;
  if (!stashes.empty()) send(stashes, guard);
}

void HostKeeper::send(std::span<const StashPtr> stashes, Guard guard) {
  const c10::Stream stream = stashes[0]->stream();
  const c10::StreamGuard onSourceStream(stream);
  Tensors parts;
  for (const StashPtr& stash : stashes) parts.push_back(stash->bytes());
  // The allocator cannot guard memory that is not its own.
  const bool inPlace = parts.size() == 1 && guard != Guard::Clone && parts[0].storage().resizable();

  std::shared_ptr<HostParcel> parcel;
  at::Tensor bytes;
  try {
    bytes = inPlace ? parts[0] : at::cat(parts);
    const int64_t poolBefore = usage_->pool;
    parcel = std::make_shared<HostParcel>(stashes, usage_, pool_->lease(bytes.numel()));
    if (usage_->pool != poolBefore) pace_.discardLap();
  } catch (const c10::Error&) {
    ++fallbacks_["there is no memory to move a tensor to the host"];
    outOfMemory_ = true;
    return;
  }

  const c10::Stream copies = copyStream(stream.device(), Direction::Out);
  Marker(stream).blockStream(copies);
  // The lease's memory may still be on its way back for its last user.
  Marker(copyStream(stream.device(), Direction::In)).blockStream(copies);
  const c10::StreamGuard onCopyStream(copies);
  const Marker start(copies, Marker::Kind::Timed);
  parcel->lease.write(bytes);
  latestCopy_ = parcel->left = Marker(copies, Marker::Kind::Timed);
  pace_.addCopy(start, parcel->left, bytes.numel());
  adopt(parcel, stashes);

  if (guard != Guard::Source) parcel->releaseSources();
  if (guard == Guard::Allocator) return recordUse(bytes.storage(), copies);
  parcel->leaving = bytes;
  linkFreeAt_ = std::max(linkFreeAt_, progress_) +
                static_cast<int64_t>(static_cast<double>(bytes.numel()) / share());
  departures_.emplace(guard == Guard::Clone ? progress_ + 1 : linkFreeAt_ + reach(), parcel);
}

}  // namespace fsdp::activations
