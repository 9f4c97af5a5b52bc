#include "tests/virtual_gpu/model/races.hpp"

#include <sstream>

namespace vgpu {

std::string RaceDetector::Record::describe() const {
  std::ostringstream text;
  text << name << (access == Access::Write ? " writes " : " reads ") << bytes << " bytes at 0x"
       << std::hex << begin << std::dec << ", as operation " << tick << " of stream " << stream;
  if (onDefaultStream) text << " (the default stream)";
  if (priority != 0) text << " (priority " << priority << ")";
  return text.str();
}

RaceDetector::Spans::iterator RaceDetector::cut(uintptr_t at) {
  const auto next = spans_.lower_bound(at);
  if (next == spans_.begin()) return next;
  Span& before = std::prev(next)->second;
  if (before.end <= at) return next;
  const auto rest = spans_.emplace_hint(next, at, before);
  before.end = at;
  return rest;
}

std::optional<std::string> RaceDetector::add(const Execution& execution, const std::string& name,
                                             const void* data, size_t bytes, Access access) {
  Stream& stream = execution.stream;
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t end = begin + bytes;
  const auto record = std::make_shared<const Record>(
      Record{name, stream.number(), stream.priority, &stream == &stream.gpu.legacyStream(),
             execution.clock[stream.number()], begin, bytes, access});

  const std::lock_guard lock(mutex_);
  cut(begin);
  const auto last = cut(end);
  const auto first = spans_.lower_bound(begin);
  for (auto span = first; span != last; ++span) {
    for (const Shared& other : span->second.records) {
      const bool conflicts = access == Access::Write || other->access == Access::Write;
      if (conflicts && other->tick > execution.clock[other->stream]) {
        return "no stream order, event or wait separates these accesses:\n  " + other->describe() +
               "\n  " + record->describe();
      }
    }
  }

  if (access == Access::Write) {
    spans_.emplace_hint(spans_.erase(first, last), begin, Span{end, {record}});
    return std::nullopt;
  }
  auto span = first;
  for (uintptr_t at = begin; at < end; at = span++->second.end) {
    if (span == last || span->first > at) {
      span = spans_.emplace_hint(span, at, Span{span == last ? end : span->first, {}});
    }
    std::erase_if(span->second.records, [&](const Shared& other) {
      return other->access == Access::Read && other->stream == record->stream;
    });
    span->second.records.push_back(record);
  }
  return std::nullopt;
}

void RaceDetector::forget(const void* data, size_t bytes, const Clock* finished) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const std::lock_guard lock(mutex_);
  cut(begin);
  const auto last = cut(begin + bytes);
  for (auto span = spans_.lower_bound(begin); span != last;) {
    std::erase_if(span->second.records, [&](const Shared& record) {
      return finished == nullptr || record->tick <= (*finished)[record->stream];
    });
    span = span->second.records.empty() ? spans_.erase(span) : std::next(span);
  }
}

}  // namespace vgpu
