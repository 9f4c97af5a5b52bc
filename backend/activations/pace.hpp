// Finds the share of the saved bytes that the link can carry while forward computes. It reads
// only events that have passed, so it never waits. It is used under its keeper's lock.
#pragma once

#include <deque>

#include "backend/activations/streams.hpp"

namespace fsdp::activations {

class Pace {
 public:
  // May be above one.
  double share() const { return share_; }

  void startLap(at::Device device, int64_t progress);
  // The lap ends here, unless there is more progress before endLap().
  void markLap(int64_t progress);
  void endLap();
  // For a lap in which the host did something slow that it will not do again.
  void discardLap() { lap_.reset(); }

  // Makes the stream wait, and does not count that as time spent computing.
  void wait(c10::Stream stream, const Marker& marker);
  void addCopy(const Marker& start, const Marker& end, int64_t bytes);

 private:
  struct Interval {
    Marker start;
    Marker end;
    int64_t bytes = 0;

    double seconds() const { return end.secondsSince(start); }
  };
  struct Lap {
    c10::Stream stream;
    int64_t firstProgress;
    Interval whole;
    std::vector<Interval> waits;
    size_t waitsBeforeEnd = 0;
  };

  void readCopies();
  void update();

  // Until there is a measurement. A first step has no optimizer state yet, so it can keep more.
  double share_ = 1.0 / 3;
  std::optional<Lap> lap_;
  std::deque<Lap> laps_;
  std::deque<Interval> copies_;
  std::deque<double> computeSecondsPerByte_;
  double copySeconds_ = 0;
  double copyBytes_ = 0;
};

}  // namespace fsdp::activations
