// Runs tasks in order on a thread of its own, which starts with the first. Any thread may call it.
#pragma once

#include <condition_variable>
#include <functional>
#include <vector>

#include "tests/virtual_gpu/model/worker.hpp"

namespace vgpu {

class Queue {
 public:
  using Task = std::function<void(Worker&)>;

  // An `immortal` queue is never destroyed, so its thread may end whenever it has no work.
  Queue(const Worker& worker, bool immortal) : worker_(worker), immortal_(immortal) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  // Finishes its work first.
  ~Queue() {
    if (!thread_.joinable()) return;
    push(nullptr);
    thread_.join();
  }

  void push(Task task) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(task));
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    wake_.notify_one();
  }

  bool idle() {
    const std::lock_guard lock(mutex_);
    return !busy_ && waiting_.empty();
  }

  // If the queue is idle, the caller takes its thread's place until it calls giveBack().
  Worker* borrow() {
    const std::lock_guard lock(mutex_);
    if (busy_ || !waiting_.empty()) return nullptr;
    busy_ = true;
    return &worker_;
  }

  void giveBack() {
    const std::lock_guard lock(mutex_);
    busy_ = false;
    if (!waiting_.empty()) wake_.notify_one();
  }

 private:
  static constexpr std::chrono::milliseconds kLongestIdle{100};

  void serve() {
    for (;;) {
      std::vector<Task> taken;
      {
        std::unique_lock lock(mutex_);
        while (!wake_.wait_for(lock, kLongestIdle, [&] { return !busy_ && !waiting_.empty(); })) {
          if (immortal_ && waiting_.empty()) return thread_.detach();
        }
        taken.swap(waiting_);
        busy_ = true;
      }
      for (Task& task : taken) {
        if (!task) return;
        worker_.run([&] {
          worker_.dawdle();
          task(worker_);
        });
        task = nullptr;
      }
      giveBack();
    }
  }

  Worker worker_;
  const bool immortal_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Task> waiting_;
  bool busy_ = false;
  std::thread thread_;
};

}  // namespace vgpu
