#include "tests/virtual_gpu/nccl/group.hpp"

#include <utility>

namespace vgpu::nccl {
namespace {

thread_local int depth = 0;
thread_local std::vector<Call> pending;

void run(const std::vector<Call>& calls, Execution& execution) {
  Mesh& mesh = calls[0].comm.mesh;
  std::vector<Transfer> transfers;
  for (const Call& call : calls) {
    if (mesh.aborted || !declare(execution, call.ranges, call.name)) return;
    auto& traffic = execution.stream.account().traffic[static_cast<size_t>(Engine::Kernel)];
    traffic[static_cast<size_t>(Locality::Peer)] += call.bytesSent;
    if (call.transfer) {
      transfers.push_back(*call.transfer);
      continue;
    }
    // NCCL compares nothing, and at best it hangs.
    if (std::ranges::count(mesh.allGather(Channel::Collectives, call.signature), call.signature) !=
        mesh.size) {
      fprintf(stderr, "virtual NCCL: rank %d hangs in %s, as its peers made another call\n",
              mesh.rank, call.name);
      return mesh.hang();
    }
    call.run();
  }
  mesh.move(Channel::PointToPoint, transfers);
}

void order(Stream& first, Stream& then) {
  if (&first == &then) return;
  const auto event = std::make_shared<Event>(first.gpu);
  event->record(first);
  event->block(then);
}

// One communicator's calls are one kernel, which all their streams lead up to and then wait for.
void launch(const std::vector<Call>& calls) {
  ncclComm& comm = calls[0].comm;
  Stream& stream = calls[0].stream;
  const auto capture = stream.capture();
  int toSelf = 0;
  for (const Call& call : calls) {
    demand(call.stream.capture() == capture,
           "a group's streams must all be captured in one graph, or none", ncclInvalidUsage);
    demand(&call.stream.gpu == &comm.gpu, "the stream is of another device",
           ncclUnhandledCudaError);
    if (call.transfer && call.transfer->peer == comm.mesh.rank) {
      toSelf += call.transfer->sends ? 1 : -1;
    }
  }
  demand(toSelf == 0, "a send to oneself needs its receive in the same group", ncclInvalidUsage);

  for (const Call& call : calls) order(call.stream, stream);
  comm.latest->block(stream, /*external=*/capture != nullptr);
  const auto body = [calls, token = capture ? comm.graphToken : nullptr](Execution& execution) {
    run(calls, execution);
  };
  stream.enqueue({calls[0].name, Engine::Kernel, body, /*waits=*/true});
  comm.latest->record(stream, /*external=*/capture != nullptr);
  for (const Call& call : calls) order(stream, call.stream);
}

void flush() {
  if (depth > 0) return;
  const std::vector<Call> calls = std::exchange(pending, {});
  std::vector<const ncclComm*> launched;
  for (const Call& first : calls) {
    if (std::ranges::count(launched, &first.comm) > 0) continue;
    launched.push_back(&first.comm);
    std::vector<Call> ofComm;
    std::ranges::copy_if(calls, std::back_inserter(ofComm),
                         [&](const Call& call) { return &call.comm == &first.comm; });
    launch(ofComm);
  }
}

}  // namespace

void submit(Call call) {
  pending.push_back(std::move(call));
  flush();
}

}  // namespace vgpu::nccl

using namespace vgpu::nccl;

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return call([] {
    demand(depth > 0, "no group is open", ncclInvalidUsage);
    --depth;
    flush();
  });
}
