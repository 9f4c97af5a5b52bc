#include "backend/activations/pace.hpp"

namespace fsdp::activations {
namespace {

// Bytes are not saved at an even rate, so the link needs time to catch up.
constexpr double kLinkLoad = 0.85;
// The fastest of these counts, since a lap is only ever disturbed for the worse.
constexpr size_t kLapsRemembered = 4;
// While the share stays, every step allocates alike, and the allocator's cache serves it.
constexpr double kLeastChange = 0.08;
// Something must move, or the link is never measured again.
constexpr double kLeastShare = 0.01;
constexpr double kLeastCopySeconds = 1e-6;
constexpr size_t kMostWaits = 1 << 16;

}  // namespace

void Pace::startLap(at::Device device, int64_t progress) {
  endLap();
  update();
  const c10::Stream stream = currentStreamOn(device);
  lap_ = Lap{stream, progress, {Marker(stream, Marker::Kind::Timed)}};
}

void Pace::markLap(int64_t progress) {
  if (!lap_ || lap_->whole.bytes == progress - lap_->firstProgress) return;
  lap_->whole.end = Marker(lap_->stream, Marker::Kind::Timed);
  lap_->whole.bytes = progress - lap_->firstProgress;
  lap_->waitsBeforeEnd = lap_->waits.size();
}

void Pace::endLap() {
  if (lap_ && lap_->whole.bytes > 0) {
    lap_->waits.resize(lap_->waitsBeforeEnd);
    laps_.push_back(std::move(*lap_));
  }
  lap_.reset();
}

void Pace::wait(c10::Stream stream, const Marker& marker) {
  if (marker.passed()) return;
  if (!lap_ || lap_->stream != stream) return marker.blockStream(stream);
  const Marker start(stream, Marker::Kind::Timed);
  marker.blockStream(stream);
  lap_->waits.push_back({start, Marker(stream, Marker::Kind::Timed)});
  // Saves that never meet a backward pass would make one endless lap.
  if (lap_->waits.size() > kMostWaits) discardLap();
}

void Pace::addCopy(const Marker& start, const Marker& end, int64_t bytes) {
  readCopies();
  copies_.push_back({start, end, bytes});
}

void Pace::readCopies() {
  for (; !copies_.empty() && copies_.front().end.passed(); copies_.pop_front()) {
    copySeconds_ += copies_.front().seconds();
    copyBytes_ += static_cast<double>(copies_.front().bytes);
  }
}

void Pace::update() {
  readCopies();
  for (; !laps_.empty() && laps_.front().whole.end.passed(); laps_.pop_front()) {
    const Lap& lap = laps_.front();
    double seconds = lap.whole.seconds();
    for (const Interval& wait : lap.waits) seconds -= wait.seconds();
    computeSecondsPerByte_.push_back(seconds / static_cast<double>(lap.whole.bytes));
    if (computeSecondsPerByte_.size() > kLapsRemembered) computeSecondsPerByte_.pop_front();
  }
  if (computeSecondsPerByte_.empty() || copySeconds_ < kLeastCopySeconds) return;

  const double measured =
      std::max(kLeastShare,
               kLinkLoad * std::ranges::min(computeSecondsPerByte_) * copyBytes_ / copySeconds_);
  if (std::abs(measured - share_) > kLeastChange * share_) share_ = measured;
  // Older copies count for less.
  copySeconds_ /= 2;
  copyBytes_ /= 2;
}

}  // namespace fsdp::activations
