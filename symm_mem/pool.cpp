#include "symm_mem/pool.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

constexpr size_t kBlockAlignment = 512;
constexpr size_t kWindowAlignment = size_t{2} << 20;
// A window is at least this fraction of the pool, which keeps their number logarithmic.
constexpr size_t kGrowthDivisor = 16;
// Windows are never renumbered, so the rest of the table is kept for the pool's own.
constexpr size_t kMaxAdoptions = kMaxPoolWindows / 2;
// Even an idle device takes a moment to pass a new fence, which is no reason to grow.
constexpr std::chrono::microseconds kFenceLatency{100};

}  // namespace

std::byte* Pool::allocate(size_t bytes, size_t limitBytes) {
  bytes = roundUp(std::max<size_t>(bytes, 1), kBlockAlignment);
  const std::lock_guard lock(mutex_);
  const auto fits = [&] { return freeBySize_.lower_bound({bytes, nullptr}) != freeBySize_.end(); };
  try {
    if (!unfenced_.empty()) {
      auto fence = provider_.fence();
      cooling_.push_back({std::move(fence), std::exchange(unfenced_, {})});
    }
  } catch (const Unavailable&) {  // NOLINT(bugprone-empty-catch)
    // Another thread is capturing a graph. The freed blocks stay out of use until a later call.
  }
  const auto until = std::chrono::steady_clock::now() + kFenceLatency;
  do {
    reclaim();
  } while (!fits() && !cooling_.empty() && std::chrono::steady_clock::now() < until);
  if (!fits()) grow(bytes, limitBytes);

  const auto [freeBytes, data] =
      freeBySize_.extract(freeBySize_.lower_bound({bytes, nullptr})).value();
  Block& block = blocks_.at(data);
  block = {bytes, block.window, State::Live, ++allocations_};
  if (freeBytes > bytes) {
    blocks_[data + bytes] = {freeBytes - bytes, block.window, State::Free, 0};
    freeBySize_.emplace(freeBytes - bytes, data + bytes);
  }
  usage_.usedBytes += bytes;
  if (provider_.servesChildren()) copiedAtFork_.try_emplace(data, data, bytes);
  return data;
}

// The fence is left to the next allocation: a free can come at any moment, also during a graph
// capture, when the device must not be asked for one.
void Pool::free(std::byte* block) {
  if (origin_.isInherited()) return;  // the lock may be held by a thread that the child lacks
  const std::lock_guard lock(mutex_);
  Block& freed = blocks_.at(block);
  freed.state = State::Cooling;
  copiedAtFork_.erase(block);
  usage_.usedBytes -= freed.bytes;
  unfenced_.push_back(block);
}

void Pool::adopt(std::byte* data) {
  const std::lock_guard lock(mutex_);
  if (blocks_.contains(data)) return;
  if (adoptions_ == kMaxAdoptions || windows_.size() == kMaxPoolWindows) {
    throw Unavailable(concat("a process can share ", kMaxAdoptions, " segments of memory pools"));
  }
  const size_t bytes = windows_.emplace_back(provider_.adopt(data)).memory->bytes();
  blocks_[data] = {bytes, windows_.size() - 1, State::Live, ++allocations_};
  adopted_.insert(data);
  ++adoptions_;
}

void Pool::disown(std::byte* data) {
  const std::lock_guard lock(mutex_);
  if (adopted_.erase(data) != 0) windows_[blocks_.extract(data).mapped().window] = {};
}

void Pool::reclaim() {
  while (!cooling_.empty() && (!cooling_.front().fence || cooling_.front().fence->passed())) {
    for (std::byte* block : cooling_.front().blocks) markFree(blocks_.find(block));
    cooling_.pop_front();
  }
}

void Pool::markFree(Blocks::iterator block) {
  const auto mergesWith = [&](Blocks::iterator other) {
    if (other->second.state != State::Free || other->second.window != block->second.window) {
      return false;
    }
    freeBySize_.erase({other->second.bytes, other->first});
    return true;
  };
  if (const auto next = std::next(block); next != blocks_.end() && mergesWith(next)) {
    block->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && mergesWith(std::prev(block))) {
    std::prev(block)->second.bytes += block->second.bytes;
    block = std::prev(blocks_.erase(block));
  }
  block->second.state = State::Free;
  freeBySize_.emplace(block->second.bytes, block->first);
}

void Pool::grow(size_t bytes, size_t limitBytes) {
  const size_t room = limitBytes - std::min(limitBytes, usage_.reservedBytes);
  if (bytes > room) {
    throw Unavailable(concat("the pool is at its limit of ", limitBytes, " bytes (pool_limit)"));
  }
  if (windows_.size() == kMaxPoolWindows) {
    throw Unavailable(concat("the pool is at its limit of ", kMaxPoolWindows, " windows"));
  }
  const size_t wanted = std::max(bytes, usage_.reservedBytes / kGrowthDivisor);
  const size_t windowBytes =
      std::min(roundUp(wanted, kWindowAlignment), room / kBlockAlignment * kBlockAlignment);
  std::byte* data = windows_.emplace_back(provider_.allocate(windowBytes)).memory->data();
  blocks_[data] = {windowBytes, windows_.size() - 1, State::Free, 0};
  freeBySize_.emplace(windowBytes, data);
  usage_.reservedBytes += windowBytes;
}

std::optional<Pool::Placement> Pool::locate(const std::byte* data, size_t bytes) const {
  dropForkSnapshot();  // the rank is back at its collectives, so its forks are over
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(data);
  if (after == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(after);
  const uintptr_t intoBlock =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(start);
  if (block.state != State::Live || intoBlock + bytes > block.bytes) return std::nullopt;
  const auto offset = static_cast<uint64_t>(data - windows_[block.window].memory->data());
  return Placement{{block.window, offset}, block.allocation};
}

std::vector<std::string> Pool::handlesFrom(size_t first) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> handles;
  for (size_t index = first; index < windows_.size(); ++index) {
    handles.push_back(windows_[index].handle);
  }
  return handles;
}

Pool::Usage Pool::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

}  // namespace fsdp
