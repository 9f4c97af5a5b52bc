// A bounded allocator over windows. There is one per process and device; any thread may call it.
// It never waits for a peer, and keeps its windows, so that peers' mappings stay valid.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "symm_mem/fork.hpp"
#include "symm_mem/fork_snapshot.hpp"
#include "symm_mem/location.hpp"
#include "symm_mem/window.hpp"

namespace fsdp {

class Pool {
 public:
  struct Placement {
    Location location;
    uint64_t allocation;  // never repeats, so it tells a block from a later one at its address
  };
  struct Usage {
    size_t reservedBytes = 0;
    size_t usedBytes = 0;
  };

  explicit Pool(Provider& provider) : provider_(provider) {}

  // Throws Unavailable if the pool would grow past `limitBytes`, or the provider fails.
  std::byte* allocate(size_t bytes, size_t limitBytes);
  // The block is reused once the device has finished the work that it has now. This alone may be
  // called in a forked child, where it does nothing.
  void free(std::byte* block);

  // Makes someone else's allocation a window with one live block, unless it is one already. It is
  // never handed out, and counts in no usage or limit. Throws Unavailable.
  void adopt(std::byte* data);
  // Must precede the owner's free. Ignores an address that was not adopted.
  void disown(std::byte* data);

  // Where [data, data + bytes) is, if it lies within one live block.
  std::optional<Placement> locate(const std::byte* data, size_t bytes) const;
  // The handles of the windows from index `first` on. A disowned window's is empty.
  std::vector<std::string> handlesFrom(size_t first) const;
  Usage usage() const;
  Provider& provider() const { return provider_; }

 private:
  enum class State : uint8_t { Free, Live, Cooling };
  struct Block {
    size_t bytes;
    size_t window;
    State state;
    uint64_t allocation;
  };
  using Blocks = std::map<std::byte*, Block, std::less<>>;
  struct Cooling {
    std::unique_ptr<Fence> fence;
    std::vector<std::byte*> blocks;
  };

  void reclaim();
  void markFree(Blocks::iterator block);
  void grow(size_t bytes, size_t limitBytes);

  Provider& provider_;
  mutable std::mutex mutex_;
  std::vector<Window> windows_;
  Blocks blocks_;
  std::map<std::byte*, CopiedAtFork> copiedAtFork_;  // the live blocks, on the host
  std::set<std::byte*> adopted_;
  size_t adoptions_ = 0;
  std::set<std::pair<size_t, std::byte*>> freeBySize_;
  std::vector<std::byte*> unfenced_;
  std::deque<Cooling> cooling_;
  uint64_t allocations_ = 0;
  Usage usage_;
  OnFork origin_;
};

}  // namespace fsdp
