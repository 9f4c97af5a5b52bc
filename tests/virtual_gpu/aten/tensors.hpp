// CUDA tensors as the CPU's kernels and the race detector see them.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include "tests/virtual_gpu/driver/memory.hpp"

namespace vgpu::aten {

using at::Tensor;
using c10::IValue;

inline IValue mapTensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapTensors(item, change));
  return list;
}

inline std::vector<Tensor> tensorsIn(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    mapTensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  }
  return found;
}

// CPU tensors over the same bytes, which do not keep them alive. Views of one storage stay so, for
// ATen's checks of overlap.
class Aliases {
 public:
  Tensor operator()(const Tensor& tensor) {
    TORCH_CHECK(tensor.layout() == at::kStrided, "the virtual GPU has only strided tensors");
    Tensor& alias = made_[tensor.unsafeGetTensorImpl()];
    if (alias.defined()) return alias;
    const c10::Storage& original = tensor.storage();
    c10::Storage& storage = storages_[original.unsafeGetStorageImpl()];
    if (!storage) {
      storage = c10::Storage({}, original.nbytes(),
                             at::DataPtr(const_cast<void*>(original.data()), at::kCPU),
                             c10::GetCPUAllocator(), /*resizable=*/true);
    }
    alias = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
    impl.set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) impl.set_wrapped_number(true);
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
  }

 private:
  std::map<void*, Tensor> made_;
  std::map<void*, c10::Storage> storages_;
};

// Adds the tensor's contiguous runs. Of one with very many, only the first are checked and counted.
inline void addRanges(const Tensor& tensor, Access access, std::vector<Range>& ranges) {
  constexpr size_t kMostRuns = 1 << 14;
  if (tensor.numel() == 0) return;
  std::vector<std::pair<int64_t, int64_t>> dimensions;  // stride and size
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0) {
      dimensions.emplace_back(tensor.stride(dim), tensor.size(dim));
    }
  }
  std::ranges::sort(dimensions);
  int64_t run = 1;
  std::vector<int64_t> starts{tensor.storage_offset()};
  for (const auto& [stride, size] : dimensions) {
    if (starts.size() == 1 && stride <= run) {
      run += stride * (size - 1);
      continue;
    }
    const size_t inner = starts.size();
    for (size_t index = inner; index < std::min(inner * size, kMostRuns); ++index) {
      starts.push_back(starts[index - inner] + stride);
    }
  }
  const auto* base = static_cast<const char*>(tensor.storage().data());
  const int64_t width = tensor.element_size();
  for (const int64_t start : starts) {
    ranges.push_back({base + start * width, static_cast<size_t>(run * width), access});
  }
}

}  // namespace vgpu::aten
