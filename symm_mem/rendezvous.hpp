// Slow collectives over a key-value store, for setting up memory.
// One thread at a time calls a Rendezvous; all ranks make the same calls in the same order.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fsdp {

using Clock = std::chrono::steady_clock;

class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> find(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;
};

// What ends a group's waits. Any thread may change it.
struct Patience {
  std::atomic<std::chrono::milliseconds> timeout{std::chrono::minutes(10)};
  std::atomic<bool> aborted{false};
};

class Rendezvous {
 public:
  Rendezvous(std::shared_ptr<KeyValueStore> store, int rank, int size,
             std::shared_ptr<Patience> patience);

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Patience& patience() const { return *patience_; }

  // Every rank's value, by rank. Throws GroupFailure, naming the ranks that did not come.
  std::vector<std::string> allGather(const std::string& value);

  // Gathers what `attempt` returns. If it throws Unavailable on any rank, all ranks throw the same.
  std::vector<std::string> allSucceed(const std::function<std::string()>& attempt);

 private:
  std::string keyOf(uint64_t exchange, int rank) const;

  std::shared_ptr<KeyValueStore> store_;
  int rank_;
  int size_;
  std::shared_ptr<Patience> patience_;
  uint64_t exchanges_ = 0;
};

}  // namespace fsdp
