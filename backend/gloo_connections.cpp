#include "backend/gloo_connections.hpp"

#include "backend/gloo_tree.hpp"

namespace fsdp {

std::set<int> surelyConnectedPeers(const c10d::Backend& gloo) {
  const int rank = gloo.getRank();
  const int ranks = gloo.getSize();
  std::set<int> peers;
  for (int distance = 1; distance < ranks; distance *= 2) {
    peers.insert({(rank + distance) % ranks, (rank + ranks - distance) % ranks});
  }
  return peers;
}

std::optional<std::string> GlooConnections::whyClosed(int peer, int tag) {
  const c10::impl::ExcludeDispatchKeyGuard plainTensors(c10::python_ks);
  const std::lock_guard lock(mutex_);
  WorkPtr& sentinel = sentinels_[peer];
  try {
    if (!sentinel) {
      Tensors unused{at::empty({1}, at::kByte)};
      sentinel = gloo_->recv(unused, peer, kSentinelTag + tag % kTagPeriod);
    }
    // This makes the wait return at once. A short timeout would close every connection.
    sentinel->abort();
    sentinel->wait();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return std::nullopt;
}

std::optional<std::string> GlooConnections::whyAnyClosed() {
  for (const int peer : surelyConnectedPeers(*gloo_)) {
    if (auto error = whyClosed(peer, /*tag=*/0)) return error;
  }
  return std::nullopt;
}

}  // namespace fsdp
