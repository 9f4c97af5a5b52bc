// Compares an all-to-all's splits between ranks that have no channel, over the group's Gloo.
// It uses sends and receives under a tag of its own, so it needs no turn among Gloo's collectives.
// An engine owns it. One thread at a time calls run(); any may call abort().
#pragma once

#include "backend/torch.hpp"
#include "coalescing/splits.hpp"

namespace fsdp {

class SplitCheck {
 public:
  SplitCheck(BackendPtr gloo, at::DeviceType device);

  // Collective. Throws CallRejected on every rank if any pair disagrees, or else Gloo's errors.
  void run(const Splits& splits, std::chrono::milliseconds timeout);
  // Ends the check that is running, and refuses later ones.
  void abort();

 private:
  bool isBalanced(const Splits& splits, std::chrono::milliseconds timeout);
  std::string explainFirstPair(const Splits& splits, std::chrono::milliseconds timeout);
  // Leaves the exclusive or of all ranks' `bits` in each rank's.
  void combine(const at::Tensor& bits, std::chrono::milliseconds timeout);
  void complete(const WorkPtr& transfer, std::chrono::milliseconds timeout);

  const BackendPtr gloo_;
  const int tag_;
  std::mutex mutex_;  // for the members below
  WorkPtr transfer_;
  bool aborted_ = false;
};

}  // namespace fsdp
