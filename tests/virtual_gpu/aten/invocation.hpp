// A CUDA operator's call, in a form that any thread can run on the CPU at any time.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include "tests/virtual_gpu/aten/tensors.hpp"

namespace vgpu::aten {

using torch::jit::Stack;

// Below autograd, autocast and Python's modes, which have all seen the CUDA operator.
struct Plain {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set,
                                        c10::default_excluded_set |
                                            c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::python_ks};
  c10::AutoGradMode noGrad{false};
};

// An operator with its arguments as they were when it was called.
struct Invocation {
  Stack run(Stack stack) const {
    const Plain plain;
    if (random) {
      // A function of the CUDA generator's state alone, so saving and restoring that works.
      const auto& [index, state] = *random;
      const uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
      const uint64_t offset =
          state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
      stack[index] = at::detail::createCPUGenerator(
          ((seed * 0x9e3779b97f4a7c15 + offset) * 0xbf58476d1ce4e5b9) >> 32);
    }
    op.callBoxed(&stack);
    return stack;
  }

  bool declareOn(Execution& execution) const { return declare(execution, ranges, label); }

  c10::OperatorHandle op;
  std::string label{};
  Stack arguments{};
  std::vector<Range> ranges{};
  std::optional<std::pair<size_t, at::PhiloxCudaState>> random{};
};

}  // namespace vgpu::aten
