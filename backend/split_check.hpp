// Compares an all-to-all's splits between ranks that have no channel, over the group's Gloo.
// An engine owns it. One thread at a time calls run(); any may call abort().
#pragma once

#include "backend/gloo_tree.hpp"
#include "coalescing/splits.hpp"

namespace fsdp {

class SplitCheck {
 public:
  SplitCheck(BackendPtr gloo, at::DeviceType device);

  // Collective. Throws CallRejected on every rank if any pair disagrees, or else Gloo's errors.
  void run(const Splits& splits, std::chrono::milliseconds timeout);
  // Ends the check that is running, and refuses later ones.
  void abort() { tree_.abort(); }

 private:
  bool isBalanced(const Splits& splits, std::chrono::milliseconds timeout);
  std::string explainFirstPair(const Splits& splits, std::chrono::milliseconds timeout);

  GlooTree tree_;
};

}  // namespace fsdp
