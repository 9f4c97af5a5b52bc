#include "coalescing/health/attendance.hpp"

#include <algorithm>

namespace fsdp {
namespace {

// Beyond this the callers tidy up too, as the thread that usually does may be held up.
constexpr size_t kMostEntries = 4096;

}  // namespace

void Attendance::begin(OpenCall call) {
  call.since = Clock::now();
  const std::lock_guard lock(mutex_);
  auto& entries = series_[static_cast<size_t>(call.series)];
  if (entries.size() > kMostEntries) dropFinished(entries);
  entries.push_back({std::move(call), {}});
}

void Attendance::end(Series series, uint64_t number, IsOver isOver) {
  const std::lock_guard lock(mutex_);
  auto& entries = series_[static_cast<size_t>(series)];
  const auto entry = std::find_if(entries.rbegin(), entries.rend(),
                                  [&](const Entry& open) { return open.call.number == number; });
  if (entry == entries.rend()) return;
  if (isOver) {
    entry->isOver = std::move(isOver);
  } else {
    entries.erase(std::next(entry).base());
  }
}

void Attendance::noteAwaited(Series series, const std::string& awaited) {
  const std::lock_guard lock(mutex_);
  auto& entries = series_[static_cast<size_t>(series)];
  if (!entries.empty()) entries.front().call.awaited = awaited;
}

// Calls finish in order, so only the oldest is asked.
void Attendance::dropFinished(std::deque<Entry>& entries) {
  while (!entries.empty() && entries.front().isOver && entries.front().isOver()) {
    entries.pop_front();
    if (!entries.empty()) entries.front().call.since = Clock::now();
  }
}

std::vector<OpenCall> Attendance::oldest(Clock::duration atLeast) {
  std::vector<OpenCall> calls;
  const std::lock_guard lock(mutex_);
  for (auto& entries : series_) {
    dropFinished(entries);
    if (!entries.empty() && Clock::now() - entries.front().call.since >= atLeast) {
      calls.push_back(entries.front().call);
    }
  }
  return calls;
}

}  // namespace fsdp
