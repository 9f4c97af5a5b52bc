#include "coalescing/network/device_network.hpp"

#include "symm_mem/error.hpp"
#include "symm_mem/window.hpp"

namespace fsdp {
namespace {

// Half of a slot, too, has whole cells for all nodes. The ballot follows the slots.
size_t deviceSlotBytes(size_t stagingBytes, int nodes) {
  const size_t unit = 2 * kCellAlignment * nodes;
  return std::max<size_t>((stagingBytes - sizeof(uint64_t)) / kStagingSlots / unit, 1) * unit;
}

}  // namespace

DeviceNetwork::DeviceNetwork(Device& device, DeviceChannel& channel, DeviceRail& rail,
                             Layout layout, const Settings& settings)
    : device_(device),
      channel_(channel),
      rail_(rail),
      layout_(std::move(layout)),
      settings_(settings),
      slotBytes_(deviceSlotBytes(settings.stagingBytes, layout_.nodes())),
      filled_(device.makeEvent()),
      exchanged_(device.makeEvent()),
      memory_(device.allocate(stagingBytes() + sizeof(uint64_t), rail.stream())) {}

DeviceNetwork::~DeviceNetwork() {
  channel_.drain();
  device_.free(memory_, rail_.stream());
}

// NCCL connects each of its algorithms when a size first calls for it, and a peer at its first
// send.
void DeviceNetwork::connect(StreamHandle stream) {
  try {
    rail_.allReduce(ballot());
    const size_t blockBytes = slotBytes_ / layout_.nodes();
    for (uint64_t count = blockBytes / sizeof(float); count > 0; count /= 4) {
      const Leg leg{{0, 0, 1, 0, count, 0, Scalar::F32}};
      rail_.reduceScatter(leg, slot(0));
      rail_.allGather(leg, slot(0));
    }
    if (settings_.roundsSums) {
      rail_.allToAll(roundingOf(0).sent, roundingOf(0).received, blockBytes / 4);
    }
    exchanged_->record(rail_.stream());
    exchanged_->block(stream);
  } catch (const Unavailable& error) {
    throw GroupFailure(
        concat("rank ", layout_.rank(), " could not reach the other nodes: ", error.what()));
  }
}

void DeviceNetwork::enqueue(const Call& call, StreamHandle stream,
                            DeviceChannel::Finished finished) {
  const auto current = device_.makeCurrent();
  if (call.shape.collective == Collective::AllGather) {
    enqueueGather(call, stream, std::move(finished));
  } else {
    enqueueSum(call, stream, std::move(finished));
  }
}

void DeviceNetwork::enqueueGather(const Call& call, StreamHandle stream,
                                  DeviceChannel::Finished finished) {
  const Legs legs = legsOf(call, slotBytes_);
  uint64_t bytes = 0;
  for (size_t leg = 0; leg < legs.size(); ++leg) {
    for (const Tile& tile : legs[leg]) bytes += tile.blockBytes() * (layout_.nodes() - 1);
  }
  const Stages stages{
      [&](size_t leg) { channel_.addOwnPart(ownPart(call, legs, leg), stream); },
      [&](size_t leg) { rail_.allGather(legs[leg], slot(leg)); },
      [&](size_t leg) { channel_.addPart(legs.withinNode(legs[leg], slot(leg)), stream); }};
  enqueueLegs(call, legs, stages, bytes, stream, std::move(finished));
}

void DeviceNetwork::enqueueSum(const Call& call, StreamHandle stream,
                               DeviceChannel::Finished finished) {
  const bool rounds = settings_.roundsSums && !selfTest_;
  roundedCalls_ += rounds ? 1 : 0;
  const Legs legs = legsOf(call, rounds ? slotBytes_ / 2 : slotBytes_);
  std::vector<RailSum> sums;
  sums.reserve(legs.size());
  uint64_t bytes = 0;
  for (size_t leg = 0; leg < legs.size(); ++leg) {
    const auto rounding = rounds ? std::optional(roundingOf(leg)) : std::nullopt;
    bytes += sums.emplace_back(legs, leg, layout_, slot(leg), rounding).bytesSent();
  }
  const auto fill = [&](size_t leg) {
    channel_.addPart(legs.withinNode(legs[leg], slot(leg)), stream);
    sums[leg].round(device_, stream);
  };
  const auto exchange = [&](size_t leg) { sums[leg].exchange(rail_); };
  const auto empty = [&](size_t leg) {
    sums[leg].add(device_, stream);
    channel_.addOwnPart(ownPart(call, legs, leg), stream);
  };
  enqueueLegs(call, legs, {fill, exchange, empty}, bytes, stream, std::move(finished));
}

// While the rail has one slot, `stream` empties the other and fills it again. All ranks enqueue in
// this order, which is also valid in sequence, so kernels that cannot run side by side still end.
//
// An aborted collective ends like any other, and may have sent garbage to a healthy peer. Only a
// later one can show that, so a vote follows the data. A rail that loses it holds every node.
void DeviceNetwork::enqueueLegs(const Call& call, const Legs& legs, const Stages& stages,
                                uint64_t bytesSent, StreamHandle stream,
                                DeviceChannel::Finished finished) {
  const size_t count = legs.size();
  Outcome outcome{Route::Staged, bytesSent, {}, /*acrossNodes=*/true};
  if (count == 0) return finished(outcome);
  Call whole;
  whole.shape.name = call.shape.name;
  whole.shape.announced = describeAcrossNodes(call);
  outcome.fallbackReason =
      channel_.reserveStaging(whole, legs.withinNode(legs[0], slot(0)), stream);
  auto report = [outcome, finished = std::move(finished)] { finished(outcome); };

  // Always new, since an aborted kernel of NCCL's may add what an earlier one has left behind.
  const uint64_t vote = std::hash<std::string>{}(whole.shape.announced) + ++ballots_;
  channel_.enqueueInParts(whole, stream, std::move(report), [&] {
    for (size_t leg = 0; leg < count; ++leg) {
      stages.fill(leg);
      filled_->record(stream);
      if (leg > 0) exchanged_->block(stream);
      filled_->block(rail_.stream());
      stages.exchange(leg);
      if (leg + 1 == count) {
        channel_.addVote(ballot(), vote, rail_.stream());
        rail_.allReduce(ballot());
      }
      exchanged_->record(rail_.stream());
      if (leg > 0) stages.empty(leg - 1);
    }
    exchanged_->block(stream);
    channel_.addCheck(whole, ballot(), vote * layout_.nodes(), stream);
    stages.empty(count - 1);
  });
}

// The channel would not give a short last leg to the copy engines. So the others leave it enough.
Legs DeviceNetwork::legsOf(const Call& call, size_t mostBytes) const {
  const auto cut = [&](size_t legBytes) {
    return Legs(call, call.shape.collective, layout_, legBytes, Adder::Rail);
  };
  if (selfTest_) return cut(slotBytesFor(0, layout_.nodes()));
  Legs legs = cut(mostBytes);
  if (legs.size() < 2) return legs;
  const Tile& last = legs[legs.size() - 1].back();
  const size_t lastBytes = last.offset + last.blockBytes() * layout_.nodes();
  if (lastBytes >= mostBytes / 2) return legs;
  return cut(roundUp(mostBytes - (mostBytes / 2 - lastBytes) / (legs.size() - 1), kCellAlignment));
}

// The sums take the first half of the slot, and their messages the second.
RailSum::Rounding DeviceNetwork::roundingOf(size_t leg) {
  std::byte* sent = slot(leg) + slotBytes_ / 2;
  const uint64_t key = randomBits(randomBits(0, roundedCalls_), layout_.rank());
  return {key, sent, sent + slotBytes_ / 4, settings_.smLimit};
}

// Between this rank's shards and its node's blocks: an all-gather's cast, or the end of a sum.
Call DeviceNetwork::ownPart(const Call& call, const Legs& legs, size_t index) {
  Call own;
  own.shape.collective = call.shape.collective;
  own.accumulate = call.accumulate;
  // NCCL's own average would round this fraction to the type that travels.
  if (call.shape.reduction == Reduction::Avg) {
    own.shape.reduction = Reduction::PremulSum;
    own.factor.number = 1.0 / layout_.nodes();
  }
  for (const Tile& tile : legs[index]) {
    Segment& segment = own.shape.segments.emplace_back();
    segment.shardType = legs.shardTypeOf(tile);
    segment.fullType = tile.type;
    segment.extent = segment.chunk = legs.scalarsOf(tile, layout_.node());
    own.buffers.insert(own.buffers.end(),
                       {legs.shardOf(tile), tile.block(slot(index), layout_.node())});
    own.scales.push_back(legs.finishOf(tile).scale);
  }
  return own;
}

}  // namespace fsdp
