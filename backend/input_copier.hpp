// Copies the inputs of one asynchronous host call as it is issued, so that its caller may change
// them at once. Gloo's reduce-scatter allows that, and programs rely on it.
#pragma once

#include <map>

#include "backend/delegation.hpp"
#include "backend/exchange.hpp"
#include "backend/group.hpp"
#include "backend/request.hpp"

namespace fsdp {

class InputCopier {
 public:
  // An input among `unfinishedOutputs` has no value yet, and so is left to be read in its turn.
  InputCopier(Group& group, const Tensors& unfinishedOutputs);

  // These put the copies in the call. They throw c10::Error for a lack of memory.
  void copyInputs(Request& request) const;
  void copyInputs(Exchange& exchange) const;
  void copyInputs(Delegation& delegation) const;

 private:
  void copy(at::Tensor& input, bool peersRead) const;

  Group& group_;
  // For each start of an unfinished output, the furthest end of those that start no later.
  std::map<const std::byte*, const std::byte*> ends_;
};

}  // namespace fsdp
