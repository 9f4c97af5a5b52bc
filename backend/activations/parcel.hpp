// What one gather brings back: a large stash, or several small ones. Its stashes own it. It is used
// under its keeper's lock, and destroyed without it, on any thread.
//
// It is a table of bytes with a row for each place that it comes from: the host, or each rank. A
// stash is cut into as many slices, which lie in the same columns of every row.
#pragma once

#include <span>

#include "backend/activations/stash.hpp"

namespace fsdp::activations {

// Below this, starting a transfer takes about as long as the transfer.
constexpr int64_t kSmallBytes = int64_t{256} << 10;
constexpr int64_t kBundleBytes = int64_t{4} << 20;

class Parcel {
 public:
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;
  virtual ~Parcel();

  static int64_t sliceBytes(const Stash& stash, int rows);
  static int64_t rowBytes(std::span<const StashPtr> stashes, int rows);

  int64_t size() const { return rows_ * width_; }
  void releaseSources();
  // Whether a stash is missing, and not yet on its way.
  bool isWanted() const;
  // Starts the transfer, behind the current stream's work so far.
  void fetch();
  // The stash's bytes, after its lead, and the stream on which they are valid.
  std::pair<c10::Storage, c10::Stream> take(const Stash& stash);
  // Frees what was fetched and not taken.
  void evict();

 protected:
  // Gives the stashes their columns.
  Parcel(std::span<const StashPtr> stashes, int rows, std::shared_ptr<Usage> usage);

  // Enqueues the copies on the current stream, which is `stream`.
  virtual void copyTo(const at::Tensor& table, c10::Stream stream) = 0;

  const int rows_;
  const int64_t width_;
  Marker arrived_;

 private:
  const std::shared_ptr<Usage> usage_;
  const std::vector<std::weak_ptr<Stash>> stashes_;
  const int64_t lead_;
  c10::Stream home_;  // whose allocator the buffer is from
  at::Tensor buffer_;
  Charge prefetched_;
  size_t taken_ = 0;
};

}  // namespace fsdp::activations
