// The CUDA executor for a group that spans nodes: the node's DeviceChannel, and a DeviceRail
// between nodes. One thread at a time calls it. The channel and the rail outlive it.
#pragma once

#include "coalescing/cuda/channel.hpp"
#include "coalescing/network/device_rail.hpp"

namespace fsdp {

class DeviceNetwork {
 public:
  // Throws Unavailable, on this rank alone.
  DeviceNetwork(Device& device, DeviceChannel& channel, DeviceRail& rail, Layout layout);
  DeviceNetwork(const DeviceNetwork&) = delete;
  DeviceNetwork& operator=(const DeviceNetwork&) = delete;
  // Waits for the channel's calls.
  ~DeviceNetwork();

  // Collective, before any call. It waits for the peers' hosts, so that no call need.
  // Throws GroupFailure.
  void connect();
  // As DeviceChannel::enqueue, for an all-gather, a reduce-scatter that sums or averages floats, or
  // an announcement without splits. Not in a graph capture.
  void enqueue(const Call& call, StreamHandle stream, DeviceChannel::Finished finished);

  size_t stagingBytes() const { return kStagingSlots * slotBytes_; }
  // So that a tiny call has several. Between calls, and on all ranks alike.
  void setShortestLegs(bool shortest) { shortestLegs_ = shortest; }

 private:
  void enqueueLegs(const Call& call, const Legs& legs, uint64_t hash, StreamHandle stream);
  void requireUnanimity(uint64_t hash);
  Call ownPart(const Call& call, const Legs& legs, size_t index);
  void meet(StreamHandle stream);

  std::byte* slot(size_t leg) { return memory_ + leg % kStagingSlots * slotBytes_; }
  uint64_t* ballot() { return reinterpret_cast<uint64_t*>(memory_ + stagingBytes()); }

  Device& device_;
  DeviceChannel& channel_;
  DeviceRail& rail_;
  const Layout layout_;
  const size_t slotBytes_;
  bool shortestLegs_ = false;
  uint64_t ballots_ = 0;
  std::unique_ptr<Event> junction_;
  // The rail touches only this, so what it does after a failure cannot reach the user's tensors.
  std::byte* memory_;
};

}  // namespace fsdp
