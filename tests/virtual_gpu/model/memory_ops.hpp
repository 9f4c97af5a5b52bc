// Stream memory operations: a stream writes a word, or waits for one.
#pragma once

#include <span>

#include "tests/virtual_gpu/model/stream.hpp"

namespace vgpu {

struct MemoryOp {
  enum class Kind : uint8_t { Write, Release, AwaitEqual, AwaitAtLeast, AwaitAnd };

  bool writes() const { return kind <= Kind::Release; }

  Kind kind;
  bool wide;  // 64 bits, or else 32
  void* address;
  uint64_t value;
};

// One batch, as an operation. Refuses what cuStreamBatchMemOp does.
Operation batchOf(std::vector<MemoryOp> ops);

// A copy engine's copy. One of a single aligned word is a release, for which others may be waiting.
void copyAndWake(void* to, const void* from, size_t bytes);

// `rows` runs of `bytes`, each a pitch after the one before.
struct Copy {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
  size_t rows;
  size_t toPitch;
  size_t fromPitch;
};
// CUDA promises no order within a batch.
void copyInAnyOrder(std::span<const Copy> batch, Worker& worker);

}  // namespace vgpu
