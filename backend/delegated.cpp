// The calls that the stock backends make for us. Collectives take their turn among ours.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include "backend/cuda/gpu.hpp"
#include "backend/process_group.hpp"
#include "backend/stock_path.hpp"
#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

using c10d::OpType;

std::optional<c10::Stream> currentStreamIfGpuInUse() {
  const auto& cuda = at::detail::getCUDAHooks();
  const c10::DeviceIndex index = cuda.getCurrentDevice();
  if (!cuda.hasPrimaryContext(index)) return std::nullopt;
  return currentStreamOn({at::kCUDA, index});
}

}  // namespace

Tensors flatten(const std::vector<Tensors>& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

WorkPtr ProcessGroupFSDP::delegate(Delegation delegation) {
  ++collectives_;
  const Tensors& tensors = delegation.inputs.empty() ? delegation.outputs : delegation.inputs;
  const at::Device device = tensors.empty() ? at::kCPU : tensors[0].device();
  Engine& engine = engineFor(device);
  try {
    return block_.track(tracer_.trace(delegation.name, delegation.inputs, delegation.outputs,
                                      device, delegation.async,
                                      [&] { return engine.delegate(std::move(delegation)); }));
  } catch (const std::exception&) {
    block_.abandon();
    throw;
  }
}

WorkPtr ProcessGroupFSDP::allreduce_sparse(Tensors& tensors,
                                           const c10d::AllreduceOptions& options) {
  group_.fallBack("all_reduce", "the tensor is sparse");
  return delegate("all_reduce", OpType::_ALLREDUCE_SPARSE, tensors, tensors, options,
                  [tensors](auto& stock, const auto& chosen) mutable {
                    return stock.allreduce_sparse(tensors, chosen);
                  });
}

WorkPtr ProcessGroupFSDP::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return delegate("broadcast", OpType::BROADCAST, tensors, tensors, options,
                  [tensors](auto& stock, const auto& chosen) mutable {
                    return stock.broadcast(tensors, chosen);
                  });
}

WorkPtr ProcessGroupFSDP::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return delegate("reduce", OpType::REDUCE, tensors, tensors, options,
                  [tensors](auto& stock, auto chosen) mutable {
                    if (tensors.size() != 1 || !ncclMisreadsFactor(chosen.reduceOp, tensors[0])) {
                      return stock.reduce(tensors, chosen);
                    }
                    Tensors terms{premultiplied(chosen.reduceOp, tensors[0].data())};
                    if (stock.getRank() == chosen.rootRank)
                      terms[0] = tensors[0].data().copy_(terms[0]);
                    chosen.reduceOp = c10d::ReduceOp::SUM;
                    return stock.reduce(terms, chosen);
                  });
}

WorkPtr ProcessGroupFSDP::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                                 const c10d::GatherOptions& options) {
  return delegate("gather", OpType::GATHER, inputs, flatten(outputs), options,
                  [outputs, inputs](auto& stock, const auto& chosen) mutable {
                    return stock.gather(outputs, inputs, chosen);
                  });
}

WorkPtr ProcessGroupFSDP::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                             const c10d::GatherOptions& options) {
  Tensors inputs{input.reshape(-1)};
  std::vector<Tensors> outputs;
  checkOrRefuse("gather", input.device(), [&] {
    if (options.rootRank != rank_) return;
    TORCH_CHECK_VALUE(output.is_contiguous() && output.numel() == size_ * input.numel(),
                      "the output must be contiguous and have ", size_, " times the ",
                      input.numel(), " elements of the input");
    outputs.push_back(output.detach().view({size_, input.numel()}).unbind());
  });
  return gather(outputs, inputs, options);
}

WorkPtr ProcessGroupFSDP::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                  const c10d::ScatterOptions& options) {
  return delegate("scatter", OpType::SCATTER, flatten(inputs), outputs, options,
                  [outputs, inputs](auto& stock, const auto& chosen) mutable {
                    return stock.scatter(outputs, inputs, chosen);
                  });
}

WorkPtr ProcessGroupFSDP::barrier(const c10d::BarrierOptions& options) {
  std::vector<std::shared_ptr<c10::Event>> gpuWork;
  CudaEngine* cuda = cudaEngineIfAny();
  if (const auto latest = cuda != nullptr ? cuda->latest() : nullptr) gpuWork.push_back(latest);

  // c10d drops options.device on the way here.
  const bool namesGpu = nccl_ && (!options.device_ids.empty() || boundGpu());
  if (namesGpu || (cuda != nullptr && cuda->hasCallsBesideQueue())) {
    ++collectives_;
    if (!options.asyncOp) hostEngine_->drain();
    for (const auto& event : gpuWork) {
      event->block(currentStreamOn(cuda->device()));
    }
    group_.report.countCall("barrier", Report::kStock, 0);
    if (cuda == nullptr) {
      const auto bound = boundGpu();
      const auto index =
          bound ? bound->index() : static_cast<c10::DeviceIndex>(options.device_ids[0]);
      cuda = static_cast<CudaEngine*>(&engineFor({at::kCUDA, index}));
    }
    c10d::BarrierOptions onGpu = options;
    if (!namesGpu) onGpu.device_ids = {cuda->device().index()};
    return block_.track(tracer_.trace("barrier", {}, {}, at::kCUDA, options.asyncOp, [&] {
      return cuda->callNccl({Turn::Kind::Delegated, "barrier", options.timeout}, options.asyncOp,
                            [&] { return nccl_->barrier(onGpu); });
    }));
  }

  // c10d sends a CPU call when no device is bound, but NCCL's users expect it to wait for the GPU.
  if (const auto stream = nccl_ ? currentStreamIfGpuInUse() : std::nullopt) {
    gpuWork.push_back(std::make_shared<c10::Event>(at::kCUDA));
    gpuWork.back()->record(*stream);
  }
  for (auto& event : gpuWork) event = forAnyThread(std::move(event));
  return delegate("barrier", OpType::BARRIER, {}, {}, options,
                  [gpuWork](auto& stock, const auto& chosen) {
                    for (const auto& event : gpuWork) {
                      const RelaxedCaptureMode relaxed(event->device());
                      event->synchronize();
                    }
                    return stock.barrier(chosen);
                  });
}

void ProcessGroupFSDP::monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) {
  delegate("monitored_barrier", OpType::BARRIER, {}, {}, blocking(options),
           [waitAllRanks](auto& stock, const auto& chosen) {
             waitInStock([&stock, chosen, waitAllRanks] {
               const auto start = Clock::now();
               try {
                 stock.monitoredBarrier(chosen, waitAllRanks);
               } catch (const c10::Error& error) {
                 // Gloo has closed its connections. Only rank 0 knows who was late.
                 const bool timedOut = Clock::now() - start >= chosen.timeout * 9 / 10;
                 if (stock.getRank() == 0 && timedOut)
                   throw GroupFailure(error.what_without_backtrace());
                 throw std::runtime_error(error.what_without_backtrace());
               }
             });
             return WorkPtr();
           });
}

// These involve two ranks, so they have no turn among the group's collectives.
WorkPtr ProcessGroupFSDP::pointToPoint(std::string_view name, const Tensors& tensors,
                                       std::optional<int> peer, int tag,
                                       std::function<WorkPtr()> call) {
  runBody([&] { group_.health->throwIfFailed(); });
  WorkPtr work = tensors[0].is_cuda() ? block_.callOrHold(std::move(call))
                                      : block_.track(guardTransfer(call, name, peer, tag, group_));
  group_.report.countCall(name, Report::kStock, name == "send" ? tensors[0].nbytes() : 0);
  return work;
}

WorkPtr ProcessGroupFSDP::send(Tensors& tensors, int destination, int tag) {
  c10d::Backend& stock = stockFor(tensors.at(0).device());
  tracer_.tracePointToPoint(/*sends=*/true, tensors[0], destination);
  return pointToPoint("send", tensors, destination, tag,
                      [&stock, tensors, destination, tag]() mutable {
                        return stock.send(tensors, destination, tag);
                      });
}

WorkPtr ProcessGroupFSDP::recv(Tensors& tensors, int source, int tag) {
  c10d::Backend& stock = stockFor(tensors.at(0).device());
  tracer_.tracePointToPoint(/*sends=*/false, tensors[0], source);
  return pointToPoint("recv", tensors, source, tag, [&stock, tensors, source, tag]() mutable {
    return stock.recv(tensors, source, tag);
  });
}

WorkPtr ProcessGroupFSDP::recvAnysource(Tensors& tensors, int tag) {
  c10d::Backend& stock = stockFor(tensors.at(0).device());
  return pointToPoint("recv", tensors, std::nullopt, tag, [&stock, tensors, tag]() mutable {
    return stock.recvAnysource(tensors, tag);
  });
}

}  // namespace fsdp
