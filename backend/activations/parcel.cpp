#include "backend/activations/parcel.hpp"

namespace fsdp::activations {

// Whole words, so that the slices' fingerprints add up to the stash's.
int64_t Parcel::sliceBytes(const Stash& stash, int rows) {
  constexpr int64_t kWord = sizeof(uint64_t);
  return rows == 1 ? stash.size() : (stash.size() + rows * kWord - 1) / (rows * kWord) * kWord;
}

int64_t Parcel::rowBytes(std::span<const StashPtr> stashes, int rows) {
  int64_t bytes = 0;
  for (const StashPtr& stash : stashes) bytes += sliceBytes(*stash, rows);
  return bytes;
}

Parcel::Parcel(std::span<const StashPtr> stashes, int rows, std::shared_ptr<Usage> usage)
    : rows_(rows),
      width_(rowBytes(stashes, rows)),
      usage_(std::move(usage)),
      stashes_(stashes.begin(), stashes.end()),
      lead_(stashes.size() == 1 ? stashes[0]->lead() : 0),
      home_(stashes[0]->stream()) {
  int64_t column = 0;
  for (const StashPtr& stash : stashes) {
    stash->column = column;
    column += sliceBytes(*stash, rows);
  }
}

Parcel::~Parcel() {
  ignoringDeadDriver([&] { evict(); });
}

void Parcel::releaseSources() {
  for (const auto& member : stashes_) {
    if (const StashPtr stash = member.lock()) stash->release();
  }
}

bool Parcel::isWanted() const {
  return !buffer_.defined() && std::ranges::any_of(stashes_, [](const auto& member) {
    const StashPtr stash = member.lock();
    return stash && stash->needsParcel();
  });
}

void Parcel::fetch() {
  const at::Device device = home_.device();
  home_ = currentStreamOn(device);
  const at::Tensor buffer = emptyBytes(lead_ + size(), device);
  const c10::Stream stream = copyStream(device, Direction::In);
  // Work that is still queued may use the memory that we have just been given.
  Marker(home_).blockStream(stream);
  const c10::StreamGuard onCopyStream(stream);
  copyTo(buffer.narrow(0, lead_, size()), stream);
  arrived_ = Marker(stream);
  buffer_ = buffer;
  taken_ = 0;
  prefetched_ = Charge(usage_, &Usage::prefetched, size());
  ++usage_->gathers;
}

std::pair<c10::Storage, c10::Stream> Parcel::take(const Stash& stash) {
  if (!buffer_.defined()) fetch();
  at::Tensor bytes = buffer_;
  if (stashes_.size() > 1) {
    const c10::StreamGuard atHome(home_);
    arrived_.blockStream(home_);
    const int64_t slice = sliceBytes(stash, rows_);
    bytes = emptyBytes(stash.lead() + rows_ * slice, home_.device());
    bytes.narrow(0, stash.lead(), rows_ * slice)
        .view({rows_, slice})
        .copy_(buffer_.view({rows_, width_}).narrow(1, stash.column, slice));
  }
  if (++taken_ == stashes_.size()) evict();
  return {bytes.storage(), home_};
}

void Parcel::evict() {
  if (!buffer_.defined()) return;
  arrived_.blockStream(home_);
  buffer_.reset();
  prefetched_ = Charge();
}

}  // namespace fsdp::activations
