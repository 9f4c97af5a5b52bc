#include "backend/split_check.hpp"

#include <c10/util/ScopeExit.h>

#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

// Far from the small numbers that programs choose. Each type of device adds its own number, since
// ranks may interleave their host and CUDA calls differently.
constexpr int kFirstTag = 0x66736400;
// All ranks' splits take memory that is quadratic in their number: half a MiB for this many.
constexpr int kMostRanksInTable = 64;

}  // namespace

SplitCheck::SplitCheck(BackendPtr gloo, at::DeviceType device)
    : gloo_(std::move(gloo)), tag_(kFirstTag + static_cast<int>(device)) {}

void SplitCheck::run(const Splits& splits, std::chrono::milliseconds timeout) {
  const int rank = gloo_->getRank();
  const int ranks = gloo_->getSize();
  if (isBalanced(splits, timeout)) return;
  if (ranks > kMostRanksInTable) throw CallRejected(explainFirstPair(splits, timeout));

  const size_t width = longestDescription(ranks) + 1;
  const at::Tensor table = at::zeros({static_cast<int64_t>(ranks * width)}, at::kByte);
  auto* rows = static_cast<char*>(table.data_ptr());
  describe(splits).copy(rows + rank * width, width - 1);
  combine(table, timeout);
  std::vector<std::string> descriptions(ranks);
  for (int peer = 0; peer < ranks; ++peer) descriptions[peer] = rows + peer * width;
  throw CallRejected(explainSplits(descriptions));
}

bool SplitCheck::isBalanced(const Splits& splits, std::chrono::milliseconds timeout) {
  uint64_t balance = balanceOf(splits, gloo_->getRank());
  combine(at::from_blob(&balance, {1}, at::kLong), timeout);
  return balance == 0;
}

// Pairs are numbered by sender and then by receiver, and found by bisection.
std::string SplitCheck::explainFirstPair(const Splits& splits, std::chrono::milliseconds timeout) {
  const int64_t rank = gloo_->getRank();
  const int64_t ranks = gloo_->getSize();
  int64_t pair = 0;
  for (int64_t end = ranks * ranks; end - pair > 1;) {
    const int64_t middle = (pair + end) / 2;
    Splits before = splits;
    for (int64_t peer = 0; peer < ranks; ++peer) {
      if (rank * ranks + peer >= middle) before.sends[peer] = {};
      if (peer * ranks + rank >= middle) before.receives[peer] = {};
    }
    (isBalanced(before, timeout) ? pair : end) = middle;
  }
  const auto askOf = [&](int64_t owner, const Share& share) {
    std::array<char, 64> text{};
    if (rank == owner) {
      concat(share.elements, " elements of ", share.type).copy(text.data(), text.size() - 1);
    }
    combine(at::from_blob(text.data(), std::ssize(text), at::kByte), timeout);
    return std::string(text.data());
  };
  const int64_t sender = pair / ranks;
  const int64_t receiver = pair % ranks;
  const std::string sent = askOf(sender, splits.sends[receiver]);
  const std::string expected = askOf(receiver, splits.receives[sender]);
  return concat("mismatched splits of ", kAllToAllName, ": rank ", sender, " sends ", sent,
                " to rank ", receiver, ", which expects ", expected, "; and perhaps more");
}

// Up a binomial tree and down again. Its edges join ranks that are a power of two apart, which are
// those that even a large group has connected.
void SplitCheck::combine(const at::Tensor& bits, std::chrono::milliseconds timeout) {
  const int rank = gloo_->getRank();
  const int parent = rank & (rank - 1);
  std::vector<int> children;
  for (int step = 1; (rank & step) == 0 && rank + step < gloo_->getSize(); step *= 2) {
    children.push_back(rank + step);
  }
  Tensors own{bits};
  for (const int child : children) {
    Tensors below{at::empty_like(bits)};
    complete(gloo_->recv(below, child, tag_), timeout);
    bits.bitwise_xor_(below[0]);
  }
  if (rank > 0) {
    complete(gloo_->send(own, parent, tag_), timeout);
    complete(gloo_->recv(own, parent, tag_), timeout);
  }
  for (const int child : children) complete(gloo_->send(own, child, tag_), timeout);
}

void SplitCheck::complete(const WorkPtr& transfer, std::chrono::milliseconds timeout) {
  const auto publish = [this](WorkPtr running) {
    const std::lock_guard lock(mutex_);
    transfer_ = std::move(running);
    return !aborted_;
  };
  const auto withdraw = c10::make_scope_exit([&] { publish(nullptr); });
  if (!publish(transfer) || !transfer->wait(timeout)) {
    throw GroupFailure(concat("rank ", gloo_->getRank(), " aborted the group"));
  }
}

void SplitCheck::abort() {
  const std::lock_guard lock(mutex_);
  aborted_ = true;
  if (transfer_) transfer_->abort();
}

}  // namespace fsdp
