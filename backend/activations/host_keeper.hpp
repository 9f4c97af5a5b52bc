// The mode `host`: stashes go to pinned host memory, the oldest first, since backward needs them
// last.
//
// A source is freed in stream order: its stream waits for the copy, and the allocator can then hand
// the memory out at once. That happens at the progress by which the copy should have finished.
#pragma once

#include "backend/activations/host_pool.hpp"
#include "backend/activations/keeper.hpp"
#include "backend/activations/pace.hpp"

namespace fsdp::activations {

class HostKeeper final : public Keeper {
 public:
  double hiddenShare();

 private:
  class HostParcel;
  // What keeps the memory that a copy reads from being reused too soon.
  enum class Guard : uint8_t {
    Source,     // we hold the source, which nothing else does
    Clone,      // we hold a clone, since the user may do anything to the source
    Allocator,  // the allocator frees it when the host sees the copy done
  };

  bool accepts(const at::Tensor& tensor) const override { return tensor.is_cuda(); }
  void onLapStart(at::Device device) override;
  void onSave() override;
  void onScatter(const std::vector<StashPtr>& stashes) override;
  void onEnd(bool patient) override;
  void onLapEnd() override;
  void onTidy() override;

  void sendWaiting(Visit visit);
  // Sends a large stash now, and a small one with others, if the budget allows.
  void add(const StashPtr& stash, Guard guard);
  void sendBundle(Guard guard);
  void send(std::span<const StashPtr> stashes, Guard guard);
  void releaseUpTo(int64_t progress);
  double share() const;

  const std::shared_ptr<HostPool> pool_ = std::make_shared<HostPool>(usage_);
  Pace pace_;
  std::vector<std::weak_ptr<Stash>> bundle_;
  int64_t bundleBytes_ = 0;
  std::optional<c10::Stream> bundleStream_;
  // Those that still hold device memory, by the progress at which they give it up.
  std::multimap<int64_t, std::weak_ptr<HostParcel>> departures_;
  Marker latestCopy_;
  int64_t linkFreeAt_ = 0;  // in progress
  int64_t lapStart_ = 0;
  int64_t latestLapBytes_ = 0;
  bool outOfMemory_ = false;
};

}  // namespace fsdp::activations
