// Makes calls run one after another in the order of their launch, whichever streams they are on,
// and whether they are eager or replayed from graphs. One thread at a time enters and leaves.
#pragma once

#include <utility>

#include "coalescing/cuda/device.hpp"

namespace fsdp {

class CallOrder {
 public:
  explicit CallOrder(Device& device) : latest_(device.makeEvent()), captured_(device.makeEvent()) {}

  // Around each call. `capture` is Device::captureOf(stream).
  void enter(StreamHandle stream, uint64_t capture) {
    if (capture == 0) {
      latest_->block(stream);
    } else if (std::exchange(capture_, capture) != capture) {
      latest_->blockInGraph(stream);
    } else {
      captured_->block(stream);
    }
  }

  void leave(StreamHandle stream, uint64_t capture) {
    if (capture == 0) return latest_->record(stream);
    latest_->recordInGraph(stream);
    captured_->record(stream);
  }

  // Whether the calls launched so far have finished. Any thread may ask.
  bool idle() { return latest_->happened(); }

 private:
  std::unique_ptr<Event> latest_;
  // The end of the latest call of `capture_`, which gives that graph its edges between calls.
  std::unique_ptr<Event> captured_;
  uint64_t capture_ = 0;
};

}  // namespace fsdp
