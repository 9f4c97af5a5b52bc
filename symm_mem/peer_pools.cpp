#include "symm_mem/peer_pools.hpp"

#include <algorithm>
#include <cstring>

#include "symm_mem/record.hpp"

namespace fsdp {
namespace {

// What a rank tells its peers about one buffer that it registers.
struct Entry {
  uint64_t bytes;
  Location location;
  uint64_t symmetric;
};

std::vector<std::vector<Entry>> gatherEntries(Rendezvous& rendezvous,
                                              const std::vector<Entry>& own) {
  const auto records = rendezvous.allGather(
      std::string(reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Entry)));
  std::vector<std::vector<Entry>> byRank;
  for (const auto& record : records) {
    auto& entries = byRank.emplace_back(record.size() / sizeof(Entry));
    record.copy(reinterpret_cast<char*>(entries.data()), entries.size() * sizeof(Entry));
  }
  return byRank;
}

// All ranks read the same record. After a bad one they could not number that rank's windows.
size_t countWindows(const std::string& record, size_t room, const std::string& sender) {
  try {
    const size_t count = splitFields(record).size();
    if (count > room) throw Unavailable(concat("a pool has at most ", kMaxPoolWindows));
    return count;
  } catch (const Unavailable& error) {
    throw GroupFailure(concat(sender, " sent a bad list of windows: ", error.what()));
  }
}

void checkAlike(const Rendezvous& rendezvous, const std::vector<std::vector<Entry>>& byRank) {
  const auto& first = byRank[0];
  for (int rank = 1; rank < rendezvous.size(); ++rank) {
    if (byRank[rank].size() != first.size()) {
      throw CallRejected(concat("register: ", rendezvous.nameOf(0), " passed ", first.size(),
                                " tensors, but ", rendezvous.nameOf(rank), " passed ",
                                byRank[rank].size()));
    }
    for (size_t index = 0; index < first.size(); ++index) {
      if (byRank[rank][index].bytes == first[index].bytes) continue;
      throw CallRejected(concat("register: tensors[", index, "] has ", first[index].bytes,
                                " bytes on ", rendezvous.nameOf(0), ", but ",
                                byRank[rank][index].bytes, " on ", rendezvous.nameOf(rank)));
    }
  }
}

}  // namespace

PeerPools::PeerPools(Pool& pool, Rendezvous& rendezvous)
    : pool_(pool),
      rendezvous_(rendezvous),
      windowCounts_(rendezvous.size()),
      table_(static_cast<size_t>(kMaxPoolWindows) * rendezvous.size()) {}

void PeerPools::mapNewWindows() {
  const int ranks = rendezvous_.size();
  const auto added = pool_.handlesFrom(ownWindows_.size());
  const auto records = rendezvous_.allGather(joinFields(added));
  if (std::ranges::all_of(records, &std::string::empty)) return;

  std::vector<size_t> firstNew = windowCounts_;
  for (int peer = 0; peer < ranks; ++peer) {
    windowCounts_[peer] +=
        countWindows(records[peer], kMaxPoolWindows - firstNew[peer], rendezvous_.nameOf(peer));
  }
  Visibility outcome = Visibility::Mapped;
  try {
    rendezvous_.allSucceed([&] {
      for (int peer = 0; peer < ranks; ++peer) {
        if (peer == rendezvous_.rank()) continue;
        for (const auto& handle : splitFields(records[peer])) {
          const size_t row = firstNew[peer]++;
          if (handle.empty()) continue;
          const auto& mapping = mappings_.emplace_back(pool_.provider().map(handle));
          table_.at(row * ranks + peer) = {mapping->data(), mapping->bytes()};
        }
      }
      return std::string();
    });
  } catch (const Unavailable& error) {
    outcome = Visibility::Unmappable;
    whyUnmappable_ = error.what();
  }
  ownWindows_.insert(ownWindows_.end(), added.size(), outcome);
}

size_t PeerPools::pair(const std::vector<Buffer>& buffers) {
  mapNewWindows();
  std::vector<Entry> own;
  for (const Buffer buffer : buffers) {
    const Exposure exposure = expose(buffer.data(), buffer.size());
    own.push_back({buffer.size(), exposure.location, exposure.visibility == Visibility::Mapped});
  }
  const auto byRank = gatherEntries(rendezvous_, own);
  checkAlike(rendezvous_, byRank);

  std::erase_if(pairings_, [&](const auto& known) { return !isLive(known.first, known.second); });
  size_t unpaired = 0;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const Buffer buffer = buffers[index];
    if (buffer.empty()) continue;
    const Key key{buffer.data(), buffer.size()};
    pairings_.erase(key);
    if (!std::ranges::all_of(byRank, [&](const auto& of) { return of[index].symmetric != 0; })) {
      ++unpaired;
      continue;
    }
    Pairing pairing{++pairingCount_, pool_.locate(key.first, key.second).value().allocation, {}};
    for (int rank = 0; rank < rendezvous_.size(); ++rank) {
      std::byte* data = rank == rendezvous_.rank()
                            ? buffer.data()
                            : resolve(table(), rendezvous_.size(), rank,
                                      byRank[rank][index].location, buffer.size());
      if (data == nullptr) {
        throw GroupFailure(rendezvous_.nameOf(rank) + " registered a buffer outside its pool");
      }
      pairing.byRank.push_back(data);
    }
    pairings_[key] = std::move(pairing);
  }
  return unpaired;
}

PeerPools::Exposure PeerPools::expose(const std::byte* data, size_t bytes) const {
  const auto placement = pool_.locate(data, bytes);
  if (!placement) return {Visibility::Ordinary, {}};
  const size_t window = placement->location.window;
  return {window < ownWindows_.size() ? ownWindows_[window] : Visibility::NotYetMapped,
          placement->location};
}

const PeerPools::Pairing* PeerPools::pairingOf(Buffer buffer) const {
  const auto found = pairings_.find({buffer.data(), buffer.size()});
  return found != pairings_.end() && isLive(found->first, found->second) ? &found->second : nullptr;
}

std::span<const MappedWindow> PeerPools::filledRows() const {
  return {table_.data(), std::ranges::max(windowCounts_) * rendezvous_.size()};
}

bool PeerPools::isLive(const Key& key, const Pairing& pairing) const {
  const auto placement = pool_.locate(key.first, key.second);
  return placement && placement->allocation == pairing.allocation;
}

}  // namespace fsdp
