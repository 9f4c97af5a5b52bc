// Replaces ATen's CUDA kernels by its CPU kernels, run in stream order on the same memory.
// Allocation, views, streams, events and autograd's threads remain torch's own CUDA code. A queued
// operator does not keep its tensors alive, so a missing wait or record_stream is a race.
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <malloc.h>
#include <torch/library.h>

#include <set>
#include <shared_mutex>

#include "tests/virtual_gpu/aten/rehearsal.hpp"

namespace vgpu::aten {
namespace {

// Operators hold it while they run. The exit takes it for good, before torch's objects go.
std::shared_mutex& running() {
  static auto* only = new std::shared_mutex;
  return *only;
}

void store(const Tensor& to, const Tensor& from) {
  const Plain plain;
  at::native::copy_(const_cast<Tensor&>(to), from, false);
}

bool writes(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool isGenerator(const c10::Argument& argument) {
  return argument.name() == "generator";
}

// Whether the operator leaves none of the argument's old values, and reads none.
bool overwrites(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  static const std::set<std::string> setters{
      "aten::copy_",          "aten::fill_",   "aten::zero_",   "aten::_foreach_copy_",
      "aten::_foreach_zero_", "aten::normal_", "aten::uniform_"};
  return argument.is_out() || setters.contains(schema.name());
}

class Emulation {
 public:
  Emulation(const c10::OperatorHandle& op, Stack given)
      : schema_(op.schema()),
        given_(std::move(given)),
        device_(findDevice(op)),
        onDevice_(device_),
        stream_(useStream(c10::cuda::getCurrentCUDAStream().stream())),
        invocation_(std::make_shared<Invocation>(op)),
        // These make the host wait on a GPU too.
        waits_(op.hasTag(at::Tag::data_dependent_output) ||
               (op.hasTag(at::Tag::dynamic_output_shape) && !indexesByIntegers())) {
    for (size_t index = 0; index < given_.size(); ++index) addArgument(index);
  }

  Stack run() {
    Stack results;
    std::exception_ptr error;
    const Operation now{schema_.name(), Engine::Kernel, [&](Execution& execution) {
                          try {
                            if (invocation_->declareOn(execution)) {
                              results = invocation_->run(invocation_->arguments);
                            }
                          } catch (const std::exception&) {
                            error = std::current_exception();
                          }
                        }};
    if (waits_) {
      stream_.mark();  // refuses a capture, before it could keep the operation
      unsafeDuringCapture();
      stream_.enqueue(now);
      stream_.synchronize();
    } else if (!stream_.tryRun(now)) {
      return runLater();
    }
    stream_.gpu.check();
    if (error) std::rethrow_exception(error);

    std::vector<std::pair<Tensor, Tensor>> moves;
    for (const Tensor& tensor : written_) {
      const Tensor alias = aliases_(tensor);
      if (alias.sizes() == tensor.sizes() && alias.const_data_ptr() == tensor.const_data_ptr()) {
        continue;
      }
      const Plain plain;
      moves.emplace_back(Aliases()(tensor.resize_(alias.sizes())), alias);
    }
    std::vector<Tensor> outputs;
    Stack returned = allocateLike(results, outputs);
    const auto computed = newTensorsIn(schema_, results);
    for (size_t index = 0; index < outputs.size(); ++index) {
      moves.emplace_back(outputs[index], computed[index]);
    }
    if (!moves.empty()) {
      enqueue("", [moves, label = invocation_->label](Execution& execution) {
        for (const auto& [to, from] : moves) storeResult(execution, label, to, from);
      });
    }
    return returned;
  }

 private:
  at::Device findDevice(const c10::OperatorHandle& op) const {
    std::optional<at::Device> device;
    const auto tensors = tensorsIn(given_);
    for (const Tensor& tensor : tensors) {
      if (tensor.is_cuda() && !device) device = tensor.device();
    }
    for (const IValue& value : given_) {
      if (value.isDevice() && !device) device = value.toDevice();
    }
    TORCH_CHECK(device, "the virtual GPU lacks ", schema_.name());
    for (const Tensor& tensor : tensors) {
      const bool allowed =
          tensor.device() == device || schema_.name() == "aten::copy_" ||
          (tensor.is_cpu() && (tensor.dim() == 0 || !op.hasTag(at::Tag::pointwise)));
      TORCH_CHECK(allowed, "Expected all tensors to be on the same device, but found ", *device,
                  " and ", tensor.device());
    }
    return device->has_index() ? *device : at::Device(at::kCUDA, c10::cuda::current_device());
  }

  // Only a mask makes the size of the result depend on data.
  bool indexesByIntegers() const {
    return schema_.name() == "aten::index" &&
           std::ranges::none_of(tensorsIn(given_[1]), [](const Tensor& index) {
             return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
           });
  }

  void addArgument(size_t index) {
    const c10::Argument& argument = schema_.arguments()[index];
    const IValue& value = given_[index];
    Invocation& invocation = *invocation_;
    if (isGenerator(argument)) {
      auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
          value.toOptional<at::Generator>(), at::cuda::detail::getDefaultCUDAGenerator());
      const std::lock_guard lock(generator->mutex_);
      invocation.random = {index, generator->philox_cuda_state(4)};
    }
    if (value.isDevice()) return invocation.arguments.emplace_back(at::Device(at::kCPU)), void();
    invocation.arguments.push_back(mapTensors(value, [&](const Tensor& tensor) {
      if (invocation.label.empty()) {
        invocation.label = c10::str(schema_.name(), " of ", tensor.dtype(), tensor.sizes());
      }
      if (writes(argument)) written_.push_back(tensor);
      if (!tensor.is_cuda()) {
        waits_ |= writes(argument);
        return writes(argument) ? aliases_(tensor) : snapshot(tensor);
      }
      if (!writes(argument) || !overwrites(schema_, argument)) {
        addRanges(tensor, Access::Read, invocation.ranges);
      }
      if (writes(argument)) addRanges(tensor, Access::Write, invocation.ranges);
      return aliases_(tensor);
    }));
  }

  // A kernel takes what it needs of a CPU tensor when it is launched.
  Tensor snapshot(const Tensor& tensor) {
    const Plain plain;
    Tensor copy = aliases_(tensor).clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }

  Stack runLater() {
    Stack results(schema_.returns().size());
    const bool hasOutArguments = std::ranges::any_of(schema_.arguments(), &c10::Argument::is_out);
    if (hasOutArguments || !std::ranges::all_of(schema_.returns(), writes)) {
      const auto rehearsal = rehearse(*invocation_, given_);
      if (resizeWritten(*rehearsal)) return Emulation(invocation_->op, given_).runLater();
      results = rehearsal->results;
    }
    std::vector<Tensor> outputs;
    Stack returned = allocateLike(results, outputs);
    enqueue(schema_.name(), [invocation = invocation_, outputs](Execution& execution) {
      if (!invocation->declareOn(execution)) return;
      const Stack results = invocation->run(invocation->arguments);
      const auto computed = newTensorsIn(invocation->op.schema(), results);
      for (size_t index = 0; index < outputs.size(); ++index) {
        storeResult(execution, invocation->label, outputs[index], computed[index]);
      }
    });
    return returned;
  }

  bool resizeWritten(const Rehearsal& rehearsal) const {
    const Plain plain;
    const auto tensors = tensorsIn(given_);
    for (const auto& [position, sizes] : rehearsal.resized) tensors[position].resize_(sizes);
    return !rehearsal.resized.empty();
  }

  static std::vector<Tensor> newTensorsIn(const c10::FunctionSchema& schema, const Stack& results) {
    std::vector<IValue> values;
    for (size_t index = 0; index < results.size(); ++index) {
      if (!writes(schema.returns()[index])) values.push_back(results[index]);
    }
    return tensorsIn(values);
  }

  // What the operator returns. `outputs` takes an alias of each new tensor.
  Stack allocateLike(const Stack& results, std::vector<Tensor>& outputs) const {
    Stack returned;
    for (size_t index = 0; index < results.size(); ++index) {
      const c10::Argument& result = schema_.returns()[index];
      if (writes(result)) {
        const auto same = std::ranges::find_if(schema_.arguments(), [&](const auto& argument) {
          return writes(argument) && *argument.alias_info() == *result.alias_info();
        });
        returned.push_back(given_.at(same - schema_.arguments().begin()));
        continue;
      }
      returned.push_back(mapTensors(results[index], [&](const Tensor& like) {
        const Plain plain;
        const auto options = like.options().device(device_);
        Tensor output = like.is_non_overlapping_and_dense()
                            ? at::empty_strided(like.sizes(), like.strides(), options)
                            : at::empty(like.sizes(), options);
        outputs.push_back(Aliases()(output));
        return output;
      }));
    }
    return returned;
  }

  static void storeResult(Execution& execution, const std::string& label, const Tensor& to,
                          const Tensor& from) {
    std::vector<Range> ranges;
    addRanges(to, Access::Write, ranges);
    if (declare(execution, ranges, label)) store(to, from);
  }

  // An error in work that is already enqueued is a device-side assertion.
  void enqueue(const std::string& name, const std::function<void(Execution&)>& work) {
    stream_.enqueue({name, Engine::Kernel, [work, op = invocation_->op](Execution& execution) {
                       const std::shared_lock alive(running(), std::try_to_lock);
                       try {
                         if (alive) work(execution);
                       } catch (const std::exception& error) {
                         faultDevice(execution, op.schema().name() + ": " + error.what());
                       }
                     }});
  }

  const c10::FunctionSchema& schema_;
  const Stack given_;
  const at::Device device_;
  const c10::cuda::CUDAGuard onDevice_;
  Stream& stream_;
  const std::shared_ptr<Invocation> invocation_;
  bool waits_;
  Aliases aliases_;
  std::vector<Tensor> written_;
};

// A block that the caching allocator takes back may have been kept until a watchdog saw its work
// end.
void watchAllocator() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& event) {
    if (event.action_ != decltype(event.action_)::FREE_COMPLETED) return;
    blockFreed(pointerOf(event.addr_), event.size_);
  });
}

void emulate(const c10::OperatorHandle& op, Stack* stack) {
  static std::once_flag first;
  std::call_once(first, [] {
    watchAllocator();
    // Results pass through the CPU's memory. Keeping that spares most page faults.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, 1 << 29);
    std::atexit([] { running().lock(); });
  });
  try {
    Emulation emulation(op, torch::jit::pop(*stack, op.schema().arguments().size()));
    for (IValue& result : emulation.run()) stack->push_back(std::move(result));
  } catch (const Refusal& refusal) {
    TORCH_CHECK(false, "CUDA error ", static_cast<int>(refusal.code), " in ", op.schema().name(),
                ": ", refusal.what());
  }
}

// torch's own copy handles the host and plain bytes, without any kernel.
void copy(const c10::OperatorHandle& op, Stack* stack) {
  const auto given = torch::jit::last(*stack, 3);
  Tensor to = given[0].toTensor();
  const Tensor from = given[1].toTensor();
  const bool plainBytes = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                          to.is_contiguous() && from.is_contiguous() &&
                          to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
  if (to.is_cuda() && from.is_cuda() && !plainBytes) return emulate(op, stack);
  at::native::copy_(to, from, given[2].toBool());
  torch::jit::drop(*stack, 2);
}

}  // namespace
}  // namespace vgpu::aten

// `kept` names the operators to leave alone, each between spaces.
extern "C" void vgpuReplaceKernels(const char* kept) {
  using namespace vgpu::aten;
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  const c10::WarningUtils::WarningHandlerGuard overridingIsMeant(&silent);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::") || strstr(kept, (" " + name.name + " ").c_str())) continue;
    const auto op = dispatcher.findOp(name).value();
    if (!op.hasSchema() || !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    const auto& returns = op.schema().returns();
    const bool isView = !returns.empty() && returns[0].alias_info() && !writes(returns[0]);
    if (isView) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<emulate>());
  }
  library->impl("aten::copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
}
