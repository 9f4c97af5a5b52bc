#include "coalescing/cuda/copy_engines.hpp"

#include <bit>
#include <cstddef>

namespace fsdp {
namespace {

using Kind = MemoryOp::Kind;

Inbox& inbox(const KernelArguments& arguments, int receiver, int sender) {
  return arguments.controls[receiver]->inboxes[arguments.call % kHeaderSlots][sender];
}

template <class Visit>
void forEachPeer(const KernelArguments& arguments, Visit visit) {
  for (int step = 1; step < arguments.size; ++step) visit((arguments.rank + step) % arguments.size);
}

void addHeader(std::vector<MemoryOp>& ops, Inbox& to, const KernelArguments& arguments,
               uint32_t flagValue) {
  ops.push_back({Kind::Write64, to.flags, uint64_t{flagValue} << 32 | flagValue});
  ops.push_back({Kind::Write64, &to.fingerprint, arguments.fingerprint});
  ops.push_back({Kind::Write32, &to.offers, arguments.offers});
  if (arguments.reduction == Reduction::PremulSum) {
    ops.push_back({Kind::Write64, &to.factor, std::bit_cast<uint64_t>(arguments.factor.number)});
  }
  for (int word = 0; arguments.mixed && word < InputTypes::kWords; ++word) {
    ops.push_back({Kind::Write64, &to.inputTypes.words[word], arguments.inputTypes.words[word]});
  }
  ops.push_back({Kind::Release32, &to.arrived, arguments.call});
}

bool isTransfer(const Step& step) {
  return step.kind == StepKind::Copy && step.to.rank != step.from.rank;
}

bool isLocalMove(const Step& step) {
  return step.moves() && !isTransfer(step);
}

std::byte* addressOf(const CopyEngines::Batch& batch, const Place& place) {
  const KernelArguments& arguments = batch.arguments;
  if (place.buffer == kStaging) {
    return reinterpret_cast<std::byte*>(arguments.controls[place.rank]) + arguments.stagingOffset +
           place.offset;
  }
  return (place.rank == arguments.rank ? arguments.buffers[place.buffer]
                                       : batch.pairedBuffer(place.buffer, place.rank)) +
         place.offset;
}

}  // namespace

bool suitsCopyEngines(const CallShape& shape, int ranks, size_t leastBytes) {
  size_t transfers = 0;
  uint64_t bytes = 0;
  for (const Segment& segment : shape.segments) {
    const bool castsOnArrival =
        shape.collective == Collective::AllGather && segment.gatheredType() != segment.fullType;
    if (segment.outer > 1 || !segment.slices.empty() || castsOnArrival) return false;
    transfers += segment.longestSlice() > 0 ? 1 : 0;
    bytes += segment.longestSlice() * sizeOf(segment.fullType);
  }
  return ranks > 1 && transfers > 0 && bytes / transfers >= leastBytes;
}

bool needsKernel(const KernelArguments& arguments, std::span<const Step> steps) {
  return std::ranges::any_of(steps, [&](const Step& step) {
    if (!isLocalMove(step)) return false;
    if (step.kind == StepKind::Reduce || step.to.buffer == kStaging) return true;
    return step.to.type != step.from.type ||
           arguments.buffers[step.to.buffer] + step.to.offset !=
               arguments.buffers[step.from.buffer] + step.from.offset;
  });
}

std::vector<MemoryOp> openGates(const KernelArguments& call) {
  // Far ahead of any round, but not so far that the cyclic comparison takes it to be behind.
  constexpr uint32_t kPastEveryRound = 1U << 30;
  std::vector<MemoryOp> ops;
  forEachPeer(
      call, [&](int peer) { addHeader(ops, inbox(call, call.rank, peer), call, kPastEveryRound); });
  return ops;
}

CopyEngines::CopyEngines(Device& device)
    : device_(device), sendStream_(device.makeStream()), junction_(device.makeEvent()) {}

void CopyEngines::enqueue(const Batch& batch, StreamHandle stream) {
  const std::span<const Step> steps = batch.schedule.steps;
  const bool forks = std::ranges::find(steps, Lane::Send, &Step::lane) != steps.end();

  greet(batch.arguments, stream);
  if (forks) order(stream, sendStream_.get());
  // In the schedule's order, which is also safe if both streams share one hardware queue.
  for (size_t next = 0; next < steps.size();) {
    const size_t first = next++;
    const Step& step = steps[first];
    StreamHandle lane = step.lane == Lane::Send ? sendStream_.get() : stream;
    if (isTransfer(step)) {
      device_.copy(addressOf(batch, step.to), addressOf(batch, step.from),
                   step.count * sizeOf(step.to.type), lane);
    } else if (step.moves()) {
      while (next < steps.size() && isLocalMove(steps[next])) ++next;
      if (needsKernel(batch.arguments, steps.subspan(first, next - first))) {
        batch.launchMoves(first, next, lane);
      }
    } else {
      synchronize(batch.arguments, step, lane);
    }
  }
  if (forks) join(stream);
}

void CopyEngines::order(StreamHandle first, StreamHandle then) {
  junction_->record(first);
  junction_->block(then);
}

// All our writes come before any wait. A peer at a different call never passes the wait for its
// fingerprint, so nothing moves; the watchdog says what differs.
void CopyEngines::greet(const KernelArguments& arguments, StreamHandle stream) {
  std::vector<MemoryOp> ops;
  Inbox& outbox = arguments.controls[arguments.rank]->outbox;
  addHeader(ops, outbox, arguments, 0);
  device_.perform(ops, stream);
  // A copy's bytes arrive in any order, so the call's number follows in a copy of its own.
  sendToPeers(arguments, &outbox, 0, offsetof(Inbox, arrived), stream);
  sendToPeers(arguments, &outbox.arrived, offsetof(Inbox, arrived), sizeof outbox.arrived, stream);

  ops.clear();
  forEachPeer(arguments, [&](int peer) {
    Inbox& from = inbox(arguments, arguments.rank, peer);
    ops.push_back({Kind::AwaitEqual32, &from.arrived, arguments.call});
    ops.push_back({Kind::AwaitEqual64, &from.fingerprint, arguments.fingerprint});
  });
  device_.perform(ops, stream);
}

void CopyEngines::synchronize(const KernelArguments& arguments, const Step& step,
                              StreamHandle stream) {
  const auto flag = static_cast<size_t>(step.flag);
  if (step.kind == StepKind::Signal) {
    uint32_t& word = arguments.controls[arguments.rank]->signals[static_cast<size_t>(step.lane)];
    device_.perform(std::array{MemoryOp{Kind::Release32, &word, step.value}}, stream);
    sendToPeers(arguments, &word, offsetof(Inbox, flags) + flag * sizeof word, sizeof word, stream);
    return;
  }
  std::vector<MemoryOp> ops;
  forEachPeer(arguments, [&](int peer) {
    ops.push_back(
        {Kind::AwaitAtLeast32, &inbox(arguments, arguments.rank, peer).flags[flag], step.value});
  });
  device_.perform(ops, stream);
}

// From CUDA 13.1 a stream memory operation cannot write a peer's memory, but a copy can.
void CopyEngines::sendToPeers(const KernelArguments& arguments, const void* from,
                              size_t inboxOffset, size_t bytes, StreamHandle stream) {
  forEachPeer(arguments, [&](int peer) {
    device_.copy(
        reinterpret_cast<std::byte*>(&inbox(arguments, peer, arguments.rank)) + inboxOffset,
        static_cast<const std::byte*>(from), bytes, stream);
  });
}

}  // namespace fsdp
