// A vector clock: for each stream, how many of its operations come before some point.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace vgpu {

class Clock {
 public:
  uint64_t operator[](size_t stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }

  size_t size() const { return ticks_.size(); }

  void tick(size_t stream) {
    if (stream >= ticks_.size()) ticks_.resize(stream + 1);
    ++ticks_[stream];
  }

  void join(const Clock& other) {
    if (other.ticks_.size() > ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t stream = 0; stream < other.ticks_.size(); ++stream) {
      ticks_[stream] = std::max(ticks_[stream], other.ticks_[stream]);
    }
  }

  bool covers(const Clock& other) const {
    for (size_t stream = 0; stream < other.ticks_.size(); ++stream) {
      if (other.ticks_[stream] > (*this)[stream]) return false;
    }
    return true;
  }

 private:
  std::vector<uint64_t> ticks_;
};

}  // namespace vgpu
