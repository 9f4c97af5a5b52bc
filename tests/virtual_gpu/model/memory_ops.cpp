#include "tests/virtual_gpu/model/memory_ops.hpp"

#include <cstring>

namespace vgpu {
namespace {

template <class Word>
void perform(const MemoryOp& op, Worker& worker) {
  using Kind = MemoryOp::Kind;
  auto* word = static_cast<Word*>(op.address);
  const auto value = static_cast<Word>(op.value);
  if (op.kind == Kind::Write) return storeAndWake(word, value, __ATOMIC_RELAXED);
  if (op.kind == Kind::Release) return storeAndWake(word, value, __ATOMIC_RELEASE);
  const auto holds = [&](Word seen) {
    if (op.kind == Kind::AwaitEqual) return seen == value;
    if (op.kind == Kind::AwaitAnd) return (seen & value) != 0;
    return static_cast<std::make_signed_t<Word>>(seen - value) >= 0;
  };
  worker.await(word, holds, "a stream's wait for a value");
}

template <class Word>
bool copyWord(void* to, const void* from, size_t bytes) {
  if (bytes != sizeof(Word) || reinterpret_cast<uintptr_t>(to) % bytes != 0) return false;
  Word value = 0;
  memcpy(&value, from, bytes);
  storeAndWake(static_cast<Word*>(to), value, __ATOMIC_RELEASE);
  return true;
}

}  // namespace

void copyAndWake(void* to, const void* from, size_t bytes) {
  if (copyWord<uint32_t>(to, from, bytes) || copyWord<uint64_t>(to, from, bytes)) return;
  memmove(to, from, bytes);
}

void copyInAnyOrder(std::span<const Copy> batch, Worker& worker) {
  const size_t first = worker.draw() % batch.size();
  for (size_t turn = 0; turn < batch.size(); ++turn) {
    const Copy& copy = batch[(first + batch.size() - turn) % batch.size()];
    for (size_t row = 0; row < copy.rows; ++row) {
      copyAndWake(copy.to + row * copy.toPitch, copy.from + row * copy.fromPitch, copy.bytes);
    }
    if (worker.draw() % 16 == 0) worker.dawdle();
  }
}

Operation batchOf(std::vector<MemoryOp> ops) {
  require(!ops.empty() && ops.size() < 256, "a batch has 1 to 255 operations");
  for (const MemoryOp& op : ops) {
    require(reinterpret_cast<uintptr_t>(op.address) % (op.wide ? 8 : 4) == 0,
            "a memory operation is aligned");
  }
  const bool waits = !std::ranges::all_of(ops, &MemoryOp::writes);
  const auto body = [ops = std::move(ops)](Execution& run) {
    for (const MemoryOp& op : ops) {
      if (run.worker.fault().raised()) return;
      op.wide ? perform<uint64_t>(op, run.worker) : perform<uint32_t>(op, run.worker);
      if (run.worker.draw() % 4 == 0) run.worker.dawdle();
    }
  };
  return {"memory operations", Engine::Frontend, body, waits};
}

}  // namespace vgpu
