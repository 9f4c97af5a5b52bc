#include "coalescing/network/device_network.hpp"

#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

// Only a call of several legs keeps both levels busy, but many nodes would cut a short leg into
// blocks that are too small for a network. By default a block has 1 MiB between these two counts.
constexpr int kFewNodes = 8;
constexpr int kManyNodes = 32;

size_t deviceSlotBytes(size_t stagingBytes, int nodes) {
  return slotBytesFor(stagingBytes / kManyNodes * std::clamp(nodes, kFewNodes, kManyNodes), nodes);
}

}  // namespace

DeviceNetwork::DeviceNetwork(Device& device, DeviceChannel& channel, DeviceRail& rail,
                             Layout layout)
    : device_(device),
      channel_(channel),
      rail_(rail),
      layout_(std::move(layout)),
      slotBytes_(deviceSlotBytes(channel.stagingLimit(), layout_.nodes())),
      junction_(device.makeEvent()),
      memory_(device.allocate(stagingBytes() + sizeof(uint64_t), rail.stream())) {}

DeviceNetwork::~DeviceNetwork() {
  channel_.drain();
  device_.free(memory_, rail_.stream());
}

// NCCL connects each of its algorithms when a size first calls for it.
void DeviceNetwork::connect() {
  try {
    rail_.allReduce(ballot());
    for (uint64_t count = slotBytes_ / layout_.nodes() / sizeof(float); count > 0; count /= 4) {
      const Leg leg{{0, 0, 1, 0, count, 0, Scalar::F32}};
      rail_.reduceScatter(leg, slot(0));
      rail_.allGather(leg, slot(0));
    }
  } catch (const Unavailable& error) {
    throw GroupFailure(
        concat("rank ", layout_.rank(), " could not reach the other nodes: ", error.what()));
  }
}

void DeviceNetwork::enqueue(const Call& call, StreamHandle stream,
                            DeviceChannel::Finished finished) {
  const int nodes = layout_.nodes();
  const Legs legs(call, call.shape.collective, layout_,
                  shortestLegs_ ? slotBytesFor(0, nodes) : slotBytes_, Adder::Rail);
  uint64_t bytes = 0;
  for (size_t index = 0; index < legs.size(); ++index) {
    for (const Tile& tile : legs[index]) bytes += tile.blockBytes() * (nodes - 1);
  }
  auto report = [bytes, finished = std::move(finished)] {
    finished({Route::Staged, bytes, {}, /*acrossNodes=*/true});
  };

  Call announcement;
  announcement.shape.name = call.shape.name;
  announcement.shape.announced = describeAcrossNodes(call);
  const uint64_t hash = std::hash<std::string>{}(announcement.shape.announced);
  channel_.enqueueInParts(announcement, stream, std::move(report), [&] {
    // A rank votes only when its whole node has announced the same call, and its rail has a rank
    // of every node. So no data leaves a node unless all ranks agree.
    meet(stream);
    requireUnanimity(hash);
    enqueueLegs(call, legs, hash, stream);
    meet(stream);
    // Whatever holds one rail holds the node, with which that rail may have shared garbage.
    if (legs.size() > 0) channel_.addPart(announcement, stream);
  });
}

// Holds the rail's stream unless all its ranks have the same hash, and none has been aborted.
void DeviceNetwork::requireUnanimity(uint64_t hash) {
  // Always new, since an aborted kernel of NCCL's may add what an earlier one has left behind.
  const uint64_t value = hash + ++ballots_;
  channel_.addVote(ballot(), value, rail_.stream());
  rail_.allReduce(ballot());
  channel_.addCheck(ballot(), value * layout_.nodes(), rail_.stream());
}

// While the rail has one slot, `stream` empties the other and fills it again. All ranks enqueue in
// this order, which is also valid in sequence, so kernels that cannot run side by side still end.
void DeviceNetwork::enqueueLegs(const Call& call, const Legs& legs, uint64_t hash,
                                StreamHandle stream) {
  if (legs.size() == 0) return;
  const bool gathers = call.shape.collective == Collective::AllGather;
  const auto addLeg = [&](size_t index, bool ofNode) {
    if (ofNode) return channel_.addPart(legs.withinNode(legs[index], slot(index)), stream);
    channel_.addOwnPart(ownPart(call, legs, index), stream);
  };
  for (size_t index = 0; index <= legs.size(); ++index) {
    if (index < legs.size()) addLeg(index, /*ofNode=*/!gathers);
    meet(stream);
    if (index == legs.size()) {
      // An aborted collective ends like any other, and the stream must not go on with its result.
      requireUnanimity(hash);
    } else if (gathers) {
      rail_.allGather(legs[index], slot(index));
    } else {
      rail_.reduceScatter(legs[index], slot(index));
    }
    if (index > 0) addLeg(index - 1, /*ofNode=*/gathers);
  }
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

// Each of the two streams waits for the other's work so far.
void DeviceNetwork::meet(StreamHandle stream) {
  junction_->record(stream);
  junction_->block(rail_.stream());
  junction_->record(rail_.stream());
  junction_->block(stream);
}

}  // namespace fsdp
