// Things to do, in order, each once a GPU has passed a marker. One thread at a time uses it.
#pragma once

#include <deque>

#include "backend/activations/streams.hpp"

namespace fsdp::activations {

class Agenda {
 public:
  // An entry is overdue once either has been reached.
  struct Time {
    int64_t scope;
    int64_t progress;
  };

  void add(Marker marker, Time due, std::function<void()> action) {
    entries_.push_back({std::move(marker), due, std::move(action)});
  }

  // Does what can be done, waiting only for what is overdue. Returns whether there was any.
  bool run(Time now) {
    bool any = false;
    while (!entries_.empty()) {
      const auto& [marker, due, unused] = entries_.front();
      if (due.scope > now.scope && due.progress > now.progress && !marker.passed()) break;
      marker.blockHost();
      const auto action = std::move(entries_.front().action);
      entries_.pop_front();
      action();
      any = true;
    }
    return any;
  }

 private:
  struct Entry {
    Marker marker;
    Time due;
    std::function<void()> action;
  };

  std::deque<Entry> entries_;
};

}  // namespace fsdp::activations
