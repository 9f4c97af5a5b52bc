// The part of one storage that saved tensors lie in. Those tensors own it together. It is used
// under its keeper's lock, and destroyed without it, on any thread.
#pragma once

#include "backend/activations/streams.hpp"
#include "backend/activations/usage.hpp"

namespace fsdp::activations {

class Parcel;

class Stash {
 public:
  // Which bytes a tensor should come back with, if its storage outlives the release.
  enum class Meaning : uint8_t {
    Alias,     // that storage's, as with autograd's own saved tensors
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
  bool isIntact() const { return source_ && static_cast<int64_t>(source_.nbytes()) >= end_; }
  // If so, nothing can change the source any more, and releasing it frees its memory.
  bool isSoleOwner() const;
  at::Tensor bytes() const { return bytesOf(source_, begin_, size()); }
  // Lets the source go. From now on the contents come from the parcel.
  void release();

  bool needsParcel() const;
  // Valid on the current stream.
  Contents contents();

  std::shared_ptr<Parcel> parcel;
  int64_t column = 0;    // where its share of each of the parcel's rows starts
  int64_t position = 0;  // the keeper's progress at its latest save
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
  c10::Storage source_;
  WeakStorage released_{c10::intrusive_ptr<c10::StorageImpl>()};
  WeakStorage restored_{c10::intrusive_ptr<c10::StorageImpl>()};
  c10::Storage restoredForAwaited_;
};

using StashPtr = std::shared_ptr<Stash>;

}  // namespace fsdp::activations
