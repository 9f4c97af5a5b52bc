// What both modes share: which tensors lie in one stash, and what to prefetch. A derived class
// says where the bytes go. The group and the saved tensors own it together; any thread may call it.
//
// The host runs far ahead of a GPU, so nothing here is planned by the clock. Time is `progress`:
// the bytes that have been saved so far.
#pragma once

#include <map>

#include "backend/activations/parcel.hpp"
#include "backend/activations/saved.hpp"

namespace fsdp::activations {

// The most that may be stored.
using Budget = std::optional<int64_t>;

class Keeper : public std::enable_shared_from_this<Keeper> {
 public:
  using Fallbacks = std::map<std::string, uint64_t>;

  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  virtual ~Keeper() = default;

  // A scope is begin(), any saves or one scatter, and end(), which may wait for peers if `patient`.
  void begin();
  // For autograd. The tensor moves once nothing else holds its storage.
  std::unique_ptr<Saved> save(const Candidate& candidate, Budget budget);
  // For the user. The tensors move now.
  std::vector<std::unique_ptr<Saved>> scatter(const std::vector<Candidate>& candidates,
                                              Budget budget);
  void end(bool patient);

  Stash::Contents load(Stash& stash, int64_t position);
  // Frees what can be freed without waiting for a peer.
  void tidy();
  Fallbacks takeFallbacks();
  const Usage& usage() const { return *usage_; }

 protected:
  // What to do with a stash that is waiting to move.
  enum class Verdict : uint8_t { Taken, Skip, Stop };

  // One that is skipped is due again after a quarter of its age, which bounds the cost of a save.
  enum class Visit : uint8_t { Due, All };

  Keeper() = default;

  // These run under the lock. A lap is the saves from one backward pass to the next.
  virtual bool accepts(const at::Tensor& tensor) const = 0;
  virtual void onBegin() {}
  virtual void onLapStart(at::Device /*device*/) {}
  virtual void onSave() = 0;
  virtual void onScatter(const std::vector<StashPtr>& stashes) = 0;
  virtual void onEnd(bool patient) = 0;
  virtual void onLapEnd() {}
  virtual void onLoad() {}
  virtual void onTidy() = 0;

  // Shows `judge` the stashes of save() that have not been taken, the longest waiting first.
  void visitWaiting(Visit visit, c10::function_ref<Verdict(const StashPtr&)> judge);
  // Makes the parcel theirs, and a subject of prefetching.
  void adopt(const std::shared_ptr<Parcel>& parcel, std::span<const StashPtr> stashes);
  bool budgetAllows(int64_t bytes) const { return !budget_ || usage_->stored + bytes <= *budget_; }
  // How far from a transfer, in progress, its result is needed. Two transfers can then be under
  // way.
  int64_t reach() const { return 2 * std::max(largestTransfer_, kBundleBytes); }

  const std::shared_ptr<Usage> usage_ = std::make_shared<Usage>();
  std::mutex mutex_;
  Budget budget_;
  int64_t progress_ = 0;
  int64_t largestTransfer_ = 0;
  Fallbacks fallbacks_;

 private:
  class Turn;
  using OpenStashes = std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Stash>>;

  struct Waiting {
    const c10::StorageImpl* storage;
    std::weak_ptr<Stash> stash;
    int64_t since;
  };

  bool isInCapture() const;
  bool canMove(const Candidate& candidate);
  // The second is whether the stash is new.
  std::pair<StashPtr, bool> stashFor(const at::Tensor& tensor, Stash::Meaning meaning,
                                     OpenStashes& open);
  void prefetch(int64_t position);

  std::optional<at::Device> gpu_;
  OpenStashes open_;
  int64_t saves_ = 0;
  std::multimap<int64_t, Waiting> waiting_;  // by the save at which they are due
  // By the position at which backward first needs them.
  std::map<int64_t, std::weak_ptr<Parcel>> parcels_;
  bool inLap_ = false;
  int64_t wholeAtLapEnd_ = 0;
  int64_t prefetchedDownTo_ = 0;
};

}  // namespace fsdp::activations
