#include "backend/activations/stash.hpp"

#include "backend/activations/parcel.hpp"

namespace fsdp::activations {

Stash::Stash(const at::Tensor& tensor, Meaning meaning, std::shared_ptr<Usage> usage)
    : usage_(std::move(usage)),
      meaning_(meaning),
      stream_(currentStreamOn(tensor.device())),
      source_(tensor.storage()) {}

void Stash::cover(const at::Tensor& tensor) {
  // The memory may be another stream's, which knows neither of our copies nor that it goes early.
  recordUse(source_, currentStreamOn(device()));
  begin_ = std::min(begin_, tensor.storage_offset() * tensor.element_size());
  end_ = std::max(
      end_, static_cast<int64_t>(at::detail::computeStorageNbytes(
                tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset())));
  charge_ = Charge(usage_, &Usage::whole, size());
}

bool Stash::isSoleOwner() const {
  // A storage that Python has once seen keeps its Python object, which holds a reference back.
  const auto owners = source_.use_count();
  return owners == 1 ||
         (owners == 2 && source_.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference());
}

void Stash::release() {
  if (meaning_ == Meaning::Alias && !isSoleOwner()) released_ = source_.getWeakStorageImpl();
  source_ = c10::Storage();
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
    return {source_, 0};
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

}  // namespace fsdp::activations
