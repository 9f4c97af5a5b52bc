// One rank's inputs and outputs for a collective, and the check of its result.
#pragma once

#include <memory>
#include <random>
#include <span>
#include <vector>

#include "benchmarks/host/world.hpp"
#include "coalescing/call.hpp"
#include "symm_mem/pool.hpp"

namespace fsdp::bench {

using Buffer = std::span<std::byte>;

// An endless sequence of scalars: a random pattern, over and over.
class Sequence {
 public:
  // The sum of these ranks' own sequences. It is a small whole number, and so exact in bf16.
  Sequence(Scalar type, uint32_t seed, std::initializer_list<int> ranks)
      : period_(kPeriod * sizeOf(type)) {
    for (const int rank : ranks) {
      std::mt19937 random(seed * kRanks + rank);
      for (size_t index = 0; index < kPeriod; ++index) {
        const auto term = static_cast<float>(1 + random() % 100);
        store(type, period_.data(), index, load<float>(type, period_.data(), index) + term);
      }
    }
  }

  // `first` is the buffer's place in the sequence, in bytes.
  void fill(Buffer buffer, size_t first) const { forEachRun(buffer, first, memcpy); }

  bool matches(Buffer buffer, size_t first) const {
    bool same = true;
    forEachRun(buffer, first, [&](const void* actual, const void* expected, size_t bytes) {
      same &= memcmp(actual, expected, bytes) == 0;
    });
    return same;
  }

 private:
  // Prime, so that data misplaced by whole shards or staging slots does not land on a repeat.
  static constexpr size_t kPeriod = 16381;

  template <class Visit>
  void forEachRun(Buffer buffer, size_t first, Visit visit) const {
    for (size_t done = 0; done < buffer.size();) {
      const size_t phase = (first + done) % period_.size();
      const size_t bytes = std::min(buffer.size() - done, period_.size() - phase);
      visit(&buffer[done], &period_[phase], bytes);
      done += bytes;
    }
  }

  std::vector<std::byte> period_;
};

struct Tensors {
  // Each is an allocation of its own: from `pool`, or if that is null from the heap, as torch's is.
  Tensors(Collective collective, const std::vector<size_t>& shardBytes, Pool* pool)
      : collective(collective), symmetric(pool != nullptr) {
    for (const size_t shard : shardBytes) {
      const size_t full = kRanks * shard;
      inputs.push_back(allocate(collective == Collective::AllGather ? shard : full, pool));
      outputs.push_back(allocate(collective == Collective::ReduceScatter ? shard : full, pool));
      fullBytes += full;
    }
  }

  void fill(Scalar type, uint32_t seed, int rank) const {
    const Sequence own(type, seed, {rank});
    size_t first = 0;
    for (size_t index = 0; index < inputs.size(); ++index) {
      own.fill(inputs[index], first);
      memset(outputs[index].data(), 0, outputs[index].size());  // no result is zero
      first += inputs[index].size();
    }
  }

  // Whether the outputs are what follows from fill() on both ranks.
  bool areRight(Scalar type, uint32_t seed, int rank) const {
    std::vector<Sequence> parts{{type, seed, {0}}, {type, seed, {1}}};
    if (collective == Collective::ReduceScatter) parts = {{type, seed, {0, 1}}};
    size_t first = 0;
    for (size_t index = 0; index < inputs.size(); ++index) {
      const size_t bytes = outputs[index].size() / parts.size();
      const size_t ours = first + (collective == Collective::AllGather ? 0 : rank * bytes);
      for (size_t part = 0; part < parts.size(); ++part) {
        if (!parts[part].matches(outputs[index].subspan(part * bytes, bytes), ours)) return false;
      }
      first += inputs[index].size();
    }
    return true;
  }

  Collective collective;
  bool symmetric;
  size_t fullBytes = 0;
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;

 private:
  Buffer allocate(size_t bytes, Pool* pool) {
    constexpr size_t kAlignment = 64;
    if (pool != nullptr) {
      owners_.emplace_back(pool->allocate(bytes, SIZE_MAX),
                           [pool](std::byte* block) { pool->free(block); });
    } else {
      owners_.emplace_back(new (std::align_val_t{kAlignment}) std::byte[bytes], [](void* block) {
        operator delete[](block, std::align_val_t{kAlignment});
      });
    }
    return {static_cast<std::byte*>(owners_.back().get()), bytes};
  }

  std::vector<std::shared_ptr<void>> owners_;
};

}  // namespace fsdp::bench
