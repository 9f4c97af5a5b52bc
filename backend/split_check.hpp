// Compares an all-to-all's splits between ranks that have no channel, over the group's Gloo.
// It has no timeout, and so runs under a GlooGuard.
#pragma once

#include "backend/gloo_tree.hpp"
#include "coalescing/splits.hpp"

namespace fsdp {

class SplitCheck {
 public:
  SplitCheck(BackendPtr gloo, at::DeviceType device);

  // Collective. Throws CallRejected on every rank if any pair disagrees, or else Gloo's errors.
  void run(const Splits& splits);

 private:
  bool isBalanced(const Splits& splits);
  std::string explainFirstPair(const Splits& splits);

  GlooTree tree_;
};

}  // namespace fsdp
