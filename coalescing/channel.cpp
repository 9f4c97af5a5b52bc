#include "coalescing/channel.hpp"

#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

constexpr size_t kPageBytes = 4096;

Topology topologyOf(const Rendezvous& rendezvous, const ChannelSettings& settings) {
  if (rendezvous.size() > kMaxRanks) {
    throw Unavailable(concat("the group has more than ", kMaxRanks, " ranks"));
  }
  // A rank on its own stages nothing.
  const size_t stagingBytes =
      rendezvous.size() == 1 ? 0 : std::max(settings.stagingBytes, kMinStagingBytes);
  return {rendezvous.rank(), rendezvous.size(), stagingBytes};
}

}  // namespace

Channel::Channel(Rendezvous& rendezvous, Pool& pool, Provider& hostMemory,
                 const ChannelSettings& settings, size_t controlBytes)
    : rendezvous_(rendezvous),
      topology_(topologyOf(rendezvous, settings)),
      policy_(settings.policy),
      nextCall_(settings.firstCall),
      board_(hostMemory, rendezvous),
      window_(pool.provider(), rendezvous,
              roundUp(controlBytes, kPageBytes) + topology_.stagingBytes),
      pools_(pool, rendezvous, board_),
      plans_(topology_) {
  for (int rank = 0; rank < topology_.size; ++rank) {
    staging_.push_back(window_.of(rank) + roundUp(controlBytes, kPageBytes));
  }
  pools_.mapNewWindows();
}

std::string Channel::whyStuck(const std::vector<int>& missing, const Plan& plan,
                              Clock::duration waited) const {
  const Patience& patience = rendezvous_.patience();
  const std::string self = rendezvous_.nameOf(topology_.rank);
  if (std::string reason = patience.whyStop(self); !reason.empty()) return reason;
  for (const int peer : missing) {
    if (const auto gone = board_.whyGone(peer)) {
      return concat(*gone, ", while ", self, " waited for it in ", titleOf(plan));
    }
  }
  const auto timeout = patience.timeout.load();
  if (waited - grace_ < timeout) return {};
  return concat(self, " timed out after ", timeout.count(), " ms waiting for ",
                missing.empty() ? "the devices, as every rank has made the call,"
                                : rendezvous_.namesOf(missing),
                " in ", titleOf(plan), board_.noteStopped(missing));
}

}  // namespace fsdp
