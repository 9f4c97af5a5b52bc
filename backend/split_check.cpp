#include "backend/split_check.hpp"

#include <c10/util/ScopeExit.h>

#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

// Far from the small numbers that programs choose. Each type of device adds its own number, since
// ranks may interleave their host and CUDA calls differently.
constexpr int kFirstTag = 0x66736400;

}  // namespace

SplitCheck::SplitCheck(BackendPtr gloo, at::DeviceType device)
    : gloo_(std::move(gloo)), tag_(kFirstTag + static_cast<int>(device)) {}

void SplitCheck::run(const Splits& splits, std::chrono::milliseconds timeout) {
  const int rank = gloo_->getRank();
  const int ranks = gloo_->getSize();
  uint64_t balance = balanceOf(splits, rank);
  combine(at::from_blob(&balance, {1}, at::kLong), timeout);
  if (balance == 0) return;

  const size_t width = longestDescription(ranks) + 1;
  const at::Tensor table = at::zeros({static_cast<int64_t>(ranks * width)}, at::kByte);
  auto* rows = static_cast<char*>(table.data_ptr());
  describe(splits).copy(rows + rank * width, width - 1);
  combine(table, timeout);
  std::vector<std::string> descriptions(ranks);
  for (int peer = 0; peer < ranks; ++peer) descriptions[peer] = rows + peer * width;
  throw CallRejected(explainSplits(descriptions));
}

// Up a binary tree and down again, so that a rank has at most six messages in a group of any size.
void SplitCheck::combine(const at::Tensor& bits, std::chrono::milliseconds timeout) {
  const int rank = gloo_->getRank();
  const int firstChild = 2 * rank + 1;
  const int endOfChildren = std::min(firstChild + 2, gloo_->getSize());
  Tensors own{bits};
  for (int child = firstChild; child < endOfChildren; ++child) {
    Tensors below{at::empty_like(bits)};
    complete(gloo_->recv(below, child, tag_), timeout);
    bits.bitwise_xor_(below[0]);
  }
  if (rank > 0) {
    complete(gloo_->send(own, (rank - 1) / 2, tag_), timeout);
    complete(gloo_->recv(own, (rank - 1) / 2, tag_), timeout);
  }
  for (int child = firstChild; child < endOfChildren; ++child) {
    complete(gloo_->send(own, child, tag_), timeout);
  }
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
