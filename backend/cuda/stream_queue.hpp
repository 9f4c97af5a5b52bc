// Puts a group's CUDA calls on streams with NCCL's semantics, each after the one before.
// A blocking call goes on the current stream. An asynchronous one goes on the queue's own, and its
// tensors are held until it has been waited for or is complete. One thread at a time calls it.
#pragma once

#include <deque>

#include "backend/job.hpp"

namespace fsdp {

// A failure that came after its call had returned. Any thread may use it.
class LateFailure {
 public:
  void set(const std::string& message);
  std::exception_ptr get() const;

 private:
  mutable std::mutex mutex_;
  std::exception_ptr error_;
};

class StreamQueue {
 public:
  StreamQueue(at::Device device, int rank);

  WorkPtr submit(Job job);
  // Any thread may call these two. Within a job of this queue they spare the driver some calls.
  bool isBeingCaptured() const;
  // An event after the current stream's work so far. A job must enqueue nothing after it.
  std::shared_ptr<c10::Event> markEnd() const;
  c10::Stream currentStream() const;
  c10::Stream ownStream() const { return ownStream_; }
  // The end of the latest call outside a graph; null before the first.
  const std::shared_ptr<c10::Event>& latest() const { return eager_.event; }
  const std::shared_ptr<LateFailure>& failure() const { return failure_; }
  // For when the device has finished.
  void releaseTensors() { held_.clear(); }

 private:
  class Held;
  class Work;
  struct End {
    std::shared_ptr<c10::Event> event;
    std::optional<c10::Stream> stream;
  };

  at::Device device_;
  int rank_;
  c10::Stream ownStream_;
  End eager_;
  End captured_;
  uint64_t capture_ = 0;
  std::deque<std::pair<std::shared_ptr<c10::Event>, std::shared_ptr<Held>>> held_;
  std::shared_ptr<LateFailure> failure_ = std::make_shared<LateFailure>();
};

}  // namespace fsdp
