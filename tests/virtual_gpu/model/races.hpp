// Finds two accesses to the same bytes, one of them a write, that nothing orders. It compares their
// vector clocks, so it finds them whichever ran first. Any thread may call it.
#pragma once

#include "tests/virtual_gpu/model/stream.hpp"

namespace vgpu {

enum class Access : uint8_t { Read, Write };

class RaceDetector {
 public:
  // To be called while the operation runs. Returns a report that names both accesses of a race.
  std::optional<std::string> add(const Execution& execution, const std::string& name,
                                 const void* data, size_t bytes, Access access);
  // Forgets the accesses to these bytes: all, or those that `finished` covers.
  void forget(const void* data, size_t bytes, const Clock* finished = nullptr);

 private:
  struct Record {
    std::string describe() const;

    std::string name;
    size_t stream;
    int priority;
    bool onDefaultStream;
    uint64_t tick;
    uintptr_t begin;
    size_t bytes;
    Access access;
  };
  using Shared = std::shared_ptr<const Record>;
  // Bytes with one history: the latest write, and each stream's latest read since.
  struct Span {
    uintptr_t end;
    std::vector<Shared> records;
  };
  using Spans = std::map<uintptr_t, Span>;

  // Cuts any span that crosses `at`, and returns the first from there on.
  Spans::iterator cut(uintptr_t at);

  std::mutex mutex_;
  Spans spans_;
};

}  // namespace vgpu
