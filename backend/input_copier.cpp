#include "backend/input_copier.hpp"

#include <span>

#include "backend/allocator.hpp"

namespace fsdp {
namespace {

bool hasBytes(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && isStrided(tensor) && tensor.numel() > 0;
}

std::span<const std::byte> spanOf(const at::Tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.storage().data()) +
              tensor.storage_offset() * tensor.itemsize(),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

}  // namespace

InputCopier::InputCopier(Group& group, const Tensors& unfinishedOutputs) : group_(group) {
  for (const at::Tensor& output : unfinishedOutputs) {
    if (!hasBytes(output)) continue;
    const auto bytes = spanOf(output);
    const std::byte*& end = ends_[bytes.data()];
    end = std::max(end, bytes.data() + bytes.size());
  }
  const std::byte* furthest = nullptr;
  for (auto& [begin, end] : ends_) end = furthest = std::max(end, furthest);
}

void InputCopier::copy(at::Tensor& input, bool peersRead) const {
  if (!hasBytes(input)) return;
  const auto bytes = spanOf(input);
  const auto after = ends_.lower_bound(bytes.data() + bytes.size());
  if (after != ends_.begin() && std::prev(after)->second > bytes.data()) return;

  const bool symmetric = peersRead && isSymmetric(input);  // so the call keeps its path
  const at::Tensor copied = symmetric ? emptySymmetric(group_, input.sizes(), input.options())
                                      : at::empty(input.sizes(), input.options());
  input = copied.copy_(input);
}

void InputCopier::copyInputs(Request& request) const {
  for (Item& item : request.items) {
    if (request.collective == Collective::AllGather) copy(item.shard, /*peersRead=*/true);
    if (request.collective == Collective::ReduceScatter) {
      for (at::Tensor& part : item.full) copy(part, /*peersRead=*/true);
    }
    copy(item.scale.tensor, /*peersRead=*/false);
  }
  if (at::Tensor factor = request.factor().tensor; factor.defined()) {
    copy(factor, /*peersRead=*/false);
    request.op.supplement_ = c10::make_intrusive<PremulFactor>(std::move(factor));
  }
}

void InputCopier::copyInputs(Exchange& exchange) const {
  for (at::Tensor& input : exchange.inputs.tensors) copy(input, /*peersRead=*/true);
}

void InputCopier::copyInputs(Delegation& delegation) const {
  if (delegation.isInPlace() && delegation.writes) return;
  for (at::Tensor& input : delegation.inputs) copy(input, /*peersRead=*/false);
}

}  // namespace fsdp
