// The shapes of an operator's results, for when its stream is too busy to compute them now. They
// come from a run on made-up data, which is remembered. Any thread may call it.
#pragma once

#include <ATen/ops/empty_strided.h>

#include <sstream>
#include <unordered_map>

#include "tests/virtual_gpu/aten/invocation.hpp"

namespace vgpu::aten {

struct Rehearsal {
  Stack results;  // its tensors have no memory
  // The new sizes of `out` arguments, by their position among the call's tensors.
  std::map<size_t, std::vector<int64_t>> resized;
};

inline std::string signatureOf(const Invocation& invocation) {
  std::ostringstream text;
  text << invocation.op.operator_name();
  for (const IValue& value : invocation.arguments) {
    const auto tensors = tensorsIn(value);
    for (const Tensor& tensor : tensors) {
      text << tensor.scalar_type() << tensor.sizes() << tensor.strides();
    }
    // Of a generator or a list of scalars, only the kind matters.
    const bool plain = tensors.empty() && !value.isGenerator() &&
                       !invocation.op.schema().name().starts_with("aten::_foreach");
    (plain ? text << value : text << value.tagKind()) << ';';
  }
  return text.str();
}

inline Rehearsal rehearseOn(int filling, const Invocation& invocation, const Stack& given) {
  const Plain plain;
  const auto originals = tensorsIn(given);
  std::vector<Tensor> standIns;
  Stack stack;
  for (const IValue& value : invocation.arguments) {
    stack.push_back(mapTensors(value, [&](const Tensor& alias) {
      if (!originals[standIns.size()].is_cuda()) return standIns.emplace_back(alias);
      const Tensor standIn = at::empty_strided(alias.sizes(), alias.strides(), alias.options());
      memset(standIn.storage().mutable_data(), 0, standIn.storage().nbytes());
      if (filling != 0) standIn.fill_(filling);
      return standIns.emplace_back(standIn);
    }));
  }
  Invocation onStandIns{invocation.op};
  if (invocation.random) onStandIns.random = {invocation.random->first, {0, uint64_t{0}}};

  Rehearsal rehearsal;
  for (const IValue& result : onStandIns.run(std::move(stack))) {
    rehearsal.results.push_back(mapTensors(result, [](const Tensor& tensor) {
      Tensor shape = Aliases()(tensor);
      shape.storage().set_data_ptr_noswap({nullptr, at::kCPU});
      return shape;
    }));
  }
  for (size_t position = 0; position < originals.size(); ++position) {
    const auto sizes = standIns[position].sizes();
    if (sizes != originals[position].sizes()) rehearsal.resized[position] = sizes.vec();
  }
  return rehearsal;
}

inline std::shared_ptr<const Rehearsal> rehearse(const Invocation& invocation, const Stack& given) {
  static std::mutex mutex;
  static auto* known = new std::unordered_map<std::string, std::shared_ptr<const Rehearsal>>;
  const std::lock_guard lock(mutex);
  auto& rehearsal = (*known)[signatureOf(invocation)];
  try {
    if (!rehearsal) rehearsal = std::make_shared<Rehearsal>(rehearseOn(0, invocation, given));
  } catch (const c10::Error&) {
    // Zero is no divisor, and no probability.
    rehearsal = std::make_shared<Rehearsal>(rehearseOn(1, invocation, given));
  }
  return rehearsal;
}

}  // namespace vgpu::aten
