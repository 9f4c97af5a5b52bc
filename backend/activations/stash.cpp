#include "backend/activations/stash.hpp"

#include "backend/activations/parcel.hpp"

namespace fsdp::activations {

Stash::Stash(const at::Tensor& tensor, Meaning meaning, std::shared_ptr<Usage> usage)
    : usage_(std::move(usage)),
      meaning_(meaning),
      stream_(currentStreamOn(tensor.device())),
      source_(Source::of(tensor.storage())) {}

void Stash::cover(const at::Tensor& tensor) {
  // The memory may be another stream's, which knows neither of our copies nor that it goes early.
  recordUse(source_->storage(), currentStreamOn(device()));
  begin_ = std::min(begin_, tensor.storage_offset() * tensor.element_size());
  end_ = std::max(
      end_, static_cast<int64_t>(at::detail::computeStorageNbytes(
                tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset())));
  charge_ = Charge(usage_, &Usage::whole, size());
}

PendingDigests Stash::takeDigest() const {
  const PendingDigests::Piece whole{bytes(), 0};
  return {{&whole, 1}, stream_};
}

void Stash::release() {
  if (meaning_ == Meaning::Alias && !source_->isSoleOwner()) {
    released_ = source_->storage().getWeakStorageImpl();
  }
  source_.reset();
  charge_ = Charge(usage_, &Usage::scattered, size());
}

bool Stash::needsParcel() const {
  return !source_ && released_.expired() && restored_.expired();
}

Stash::Contents Stash::contents() {
  wasLoaded = true;
  if (source_) {
    TORCH_CHECK(meaning_ == Meaning::Alias || isIntact(),
                "fsdp: the storage of a scattered tensor was resized while the handle needed it");
    return {source_->storage(), 0};
  }
  if (auto original = released_.lock()) return {c10::Storage(std::move(original)), 0};

  c10::Storage storage(restored_.lock());
  if (!storage) {
    std::tie(storage, stream_) = parcel->take(*this);
    restored_ = storage.getWeakStorageImpl();
  }
  // A retained graph keeps this object, but should not keep the copy.
  restoredForAwaited_ = awaited > 0 ? storage : c10::Storage();
  if (const c10::Stream current = currentStreamOn(device()); current != stream_) {
    Marker(stream_).blockStream(current);
    recordUse(storage, current);
  }
  return {std::move(storage), begin_ - lead()};
}

void Stash::checkSnapshot(const Contents& contents) const {
  // Only a source that has stayed, or that a GPU has copied later, can have been written since.
  if (meaning_ != Meaning::Snapshot || !digest || (!source_ && device().is_cpu())) return;
  constexpr const char* kWritten =
      "fsdp: a scattered tensor was written, through .data or by a raw kernel, before it had "
      "moved. Scatter a clone of it instead";
  const c10::Stream current = currentStreamOn(device());
  const PendingDigests::Piece whole{bytesOf(contents.storage, begin_ - contents.shift, size()), 0};
  digest->ready().blockStream(current);
  const PendingDigests now({&whole, 1}, current);
  if (device().is_cpu()) {
    TORCH_CHECK(now.values()[0] == digest->values()[0], kWritten);
    return;
  }
  const auto onGpu = [&](const PendingDigests& digests) {
    return digests.tensor().to(device(), at::kLong, /*non_blocking=*/true);
  };
  at::_assert_async(onGpu(now).eq(onGpu(*digest)).all(), kWritten);
}

}  // namespace fsdp::activations
