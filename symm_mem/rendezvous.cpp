#include "symm_mem/rendezvous.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

constexpr char kSucceeded = '+';
constexpr char kFailed = '-';
constexpr std::chrono::microseconds kFirstPause{100};
constexpr std::chrono::microseconds kLongestPause{20'000};

}  // namespace

Rendezvous::Rendezvous(std::shared_ptr<KeyValueStore> store, int rank, int size,
                       std::shared_ptr<Patience> patience)
    : store_(std::move(store)), rank_(rank), size_(size), patience_(std::move(patience)) {}

std::string Rendezvous::keyOf(uint64_t exchange, int rank) const {
  return concat(exchange, '/', rank);
}

std::vector<std::string> Rendezvous::allGather(const std::string& value) {
  std::vector<std::string> values(size_);
  values[rank_] = value;
  if (size_ == 1) return values;

  const uint64_t exchange = exchanges_++;
  store_->set(keyOf(exchange, rank_), value);
  std::vector<int> missing(size_);
  std::iota(missing.begin(), missing.end(), 0);
  std::erase(missing, rank_);

  // Polling, because a blocking wait would hold the store's connection and miss an abort.
  const auto start = Clock::now();
  for (auto pause = kFirstPause;; pause = std::min(pause * 2, kLongestPause)) {
    std::erase_if(missing, [&](int peer) {
      auto found = store_->find(keyOf(exchange, peer));
      if (found) values[peer] = std::move(*found);
      return found.has_value();
    });
    if (missing.empty()) break;
    if (patience_->aborted) throw GroupFailure(concat("rank ", rank_, " aborted the group"));
    const auto timeout = patience_->timeout.load();
    if (Clock::now() - start > timeout) {
      throw GroupFailure(concat("rank ", rank_, " timed out after ", timeout.count(),
                                " ms waiting for ", nameRanks(missing),
                                " to set up shared memory"));
    }
    std::this_thread::sleep_for(pause);
  }
  // Every peer has reached this exchange, so it has read the one before.
  if (exchange > 0) store_->erase(keyOf(exchange - 1, rank_));
  return values;
}

std::vector<std::string> Rendezvous::allSucceed(const std::function<std::string()>& attempt) {
  std::string outcome;
  try {
    outcome = kSucceeded + attempt();
  } catch (const Unavailable& error) {
    outcome = concat(kFailed, error.what());
  }
  auto values = allGather(outcome);
  for (int peer = 0; peer < size_; ++peer) {
    const bool failed = values[peer].starts_with(kFailed);
    values[peer].erase(0, 1);
    if (failed) throw Unavailable(concat("on rank ", peer, ", ", values[peer]));
  }
  return values;
}

}  // namespace fsdp
