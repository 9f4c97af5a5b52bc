// The part of one storage that saved tensors lie in. Those tensors own it together. It is used
// under its keeper's lock, and destroyed without it, on any thread.
#pragma once

#include "backend/activations/pending_digest.hpp"
#include "backend/activations/source.hpp"
#include "backend/activations/usage.hpp"

namespace fsdp::activations {

class Parcel;

class Stash {
 public:
  // Which bytes a tensor should come back with, if its storage is written after the save.
  enum class Meaning : uint8_t {
    Alias,     // the new ones, as with autograd's own saved tensors
    Snapshot,  // those that were saved
  };
  // The original storage's byte at `offset` is this one's at `offset - shift`.
  struct Contents {
    c10::Storage storage;
    int64_t shift;
  };

  Stash(const at::Tensor& tensor, Meaning meaning, std::shared_ptr<Usage> usage);

  // Only before seal().
  void cover(const at::Tensor& tensor);
  void seal() { sealed_ = true; }
  bool isSealed() const { return sealed_; }

  int64_t size() const { return end_ - begin_; }
  // Restored bytes start this far into their storage. Kernels choose their code, and so their
  // rounding, by alignment.
  int64_t lead() const { return begin_ % 4096; }
  c10::Stream stream() const { return stream_; }
  at::Device device() const { return stream_.device(); }

  // Whether the source is here, and has not been resized away.
  bool isIntact() const {
    return source_ && static_cast<int64_t>(source_->storage().nbytes()) >= end_;
  }
  // If so, nothing can change the source any more, and releasing it frees its memory.
  bool isSettled() const { return source_->isSettled(); }
  bool neverSettles() const { return source_->neverSettles(); }
  // Whether a copy that is made now may miss a write that the tensor should come back with.
  bool awaitsWrites() const { return meaning_ == Meaning::Alias && !isSettled(); }
  at::Tensor bytes() const { return bytesOf(source_->storage(), begin_, size()); }
  // Of the source as it is now. Throws Unavailable.
  PendingDigests takeDigest() const;
  // Lets the source go. From now on the contents come from the parcel.
  void release();

  bool needsParcel() const;
  // Valid on the current stream.
  Contents contents();
  // Raises if these are not a snapshot's bytes. A GPU asserts it, so that the host does not wait.
  void checkSnapshot(const Contents& contents) const;

  std::optional<PendingDigests> digest;  // from when the stash was given to its mode
  std::shared_ptr<Parcel> parcel;
  int64_t column = 0;          // where its share of each of the parcel's rows starts
  int64_t position = 0;        // the keeper's progress at its latest save
  bool isProvisional = false;  // whether `digest` was taken while it awaited writes
  bool wasLoaded = false;
  // Saved tensors that have been neither loaded nor dropped.
  std::atomic<int> awaited{0};

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  const std::shared_ptr<Usage> usage_;
  const Meaning meaning_;
  c10::Stream stream_;  // on which the source, or later the restored storage, is valid
  int64_t begin_ = std::numeric_limits<int64_t>::max();
  int64_t end_ = 0;
  bool sealed_ = false;
  Charge charge_;
  std::shared_ptr<const Source> source_;
  WeakStorage released_{c10::intrusive_ptr<c10::StorageImpl>()};
  WeakStorage restored_{c10::intrusive_ptr<c10::StorageImpl>()};
  c10::Storage restoredForAwaited_;
};

using StashPtr = std::shared_ptr<Stash>;

}  // namespace fsdp::activations
