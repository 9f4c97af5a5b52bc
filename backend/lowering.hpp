// Brings a checked request into the form that executors take: contiguous tensors, of dtypes that
// our kernels know, that overlap only where the call is in place. Most need no change; the others
// get a temporary copy. It lives for one call, on the thread and stream that run it.
#pragma once

#include "backend/request.hpp"

namespace fsdp {

class Lowering {
 public:
  Lowering(const Request& original, int rank, int ranks);

  const Request& request() const { return request_; }
  Call call() const;
  // Copies temporary outputs to the user's.
  void finish();
  uint64_t copiedBytes() const { return copiedBytes_; }

 private:
  void chooseTypes(Item& item);
  void separateOverlaps();
  bool isInPlace(const Item& item) const;
  void conform(at::Tensor& tensor, at::ScalarType type, bool isShard);
  void replace(at::Tensor& tensor, at::ScalarType type, bool isShard);

  const Request& original_;
  Request request_;
  int rank_;
  int ranks_;
  std::vector<std::pair<at::Tensor, at::Tensor>> writeBacks_;
  uint64_t copiedBytes_ = 0;
};

// The dtype in which `from` is summed on its way to `to`.
at::ScalarType sumTypeOf(at::ScalarType from, at::ScalarType to);

}  // namespace fsdp
