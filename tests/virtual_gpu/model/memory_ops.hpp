// Stream memory operations: a stream writes a word, or waits for one.
#pragma once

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

}  // namespace vgpu
