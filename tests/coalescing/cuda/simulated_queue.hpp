// A simulated device's hardware queue, and how simulated work waits, dawdles and faults.
// It adds as little ordering of its own as it can, so that TSan judges that of the executor.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

namespace fsdp::test {

// What memory holds before it is written, and after it is freed.
constexpr int kPoison = 0xcd;

// Unseen by the sanitizers, for which megabytes that no test uses would be most of the cost.
__attribute__((no_sanitize("address", "thread", "undefined"))) inline void poison(void* data,
                                                                                  size_t bytes) {
  auto* words = static_cast<volatile uint64_t*>(data);
  for (size_t index = 0; index < bytes / 8; ++index) words[index] = kPoison * 0x0101010101010101ULL;
}

// No wait lasts longer, so that a deadlock fails its test.
constexpr std::chrono::seconds kLongestWait{30};

// Sleeps while the word at `address` holds `seen`, for a moment at most. Spinning would starve the
// other threads, which far outnumber the cores. A futex orders nothing in the eyes of TSan.
inline void napOn(const void* address, uint32_t seen) {
  const timespec moment{.tv_sec = 0, .tv_nsec = 5'000'000};
  syscall(SYS_futex, address, FUTEX_WAIT_PRIVATE, seen, &moment, nullptr, 0);
}

inline void wakeNappers(const void* address) {
  syscall(SYS_futex, address, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

template <class Word>
void storeAndWake(Word* address, Word value, int order) {
  __atomic_store_n(address, value, order);
  wakeNappers(address);
}

// A device's sticky error. After it, as on a GPU, no more work runs and every call fails.
class Fault {
 public:
  void raise(const std::string& cause) {
    const std::lock_guard lock(mutex_);
    if (cause_.empty()) cause_ = cause;
    raised_ = true;
  }
  bool raised() const { return raised_; }
  std::string cause() const {
    const std::lock_guard lock(mutex_);
    return cause_;
  }

 private:
  mutable std::mutex mutex_;
  std::string cause_;
  std::atomic<bool> raised_{false};
};

// One thread's share of a device's time.
class Worker {
 public:
  // If there is a `baton`, the worker holds it except while it sleeps.
  Worker(Fault& fault, uint32_t seed, std::mutex* baton)
      : fault_(fault), random_(seed), baton_(baton) {}

  uint32_t draw() { return static_cast<uint32_t>(random_()); }

  template <class Work>
  void run(const Work& work) {
    if (baton_ != nullptr) baton_->lock();
    work();
    if (baton_ != nullptr) baton_->unlock();
  }

  template <class Sleep>
  void rest(const Sleep& sleep) {
    if (baton_ != nullptr) baton_->unlock();
    sleep();
    if (baton_ != nullptr) baton_->lock();
  }

  // Now and then falls behind, so that work which lacks a dependency overtakes.
  void dawdle() {
    const uint32_t lot = draw() % 256;
    if (lot >= 16) return;
    const std::chrono::microseconds delay(draw() % (lot == 0 ? 3000 : 200));
    rest([&] { std::this_thread::sleep_for(delay); });
  }

  // Waits with acquire loads. Returns early if the device faults.
  template <class Word, class Condition>
  void await(const Word* address, Condition holds, const char* what) {
    const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
    while (!fault_.raised()) {
      const Word seen = __atomic_load_n(address, __ATOMIC_ACQUIRE);
      if (holds(seen)) return;
      if (std::chrono::steady_clock::now() > deadline) fault_.raise(std::string(what) + " hung");
      rest([&] { napOn(address, static_cast<uint32_t>(seen)); });
    }
  }

 private:
  Fault& fault_;
  std::minstd_rand random_;
  std::mutex* baton_;
};

// A point that a queue, or the host, passes once.
class Marker {
 public:
  // Release and acquire: work after an event sees the work before it.
  void pass() { storeAndWake(&passed_, 1U, __ATOMIC_RELEASE); }
  bool passed() const { return __atomic_load_n(&passed_, __ATOMIC_ACQUIRE) != 0; }
  void await(Worker& worker) const {
    worker.await(
        &passed_, [](uint32_t passed) { return passed != 0; }, "a wait for an event");
  }
  // False if it waited in vain.
  bool awaitOnHost() const {
    Fault none;
    Worker host(none, 1, nullptr);
    await(host);
    return passed();
  }

 private:
  uint32_t passed_ = 0;
};

// Runs operations in order on a thread of its own. Any thread may push.
class Queue {
 public:
  using Operation = std::function<void(Worker&)>;

  Queue(Fault& fault, uint32_t seed, std::mutex* baton)
      : worker_(fault, seed, baton), thread_([this] { serve(); }) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  // Finishes its work first.
  ~Queue() {
    push(nullptr);
    thread_.join();
  }

  void push(Operation operation) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(operation));
    wake_.notify_one();
  }

 private:
  void serve() {
    for (;;) {
      std::vector<Operation> taken;
      {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [&] { return !waiting_.empty(); });
        taken.swap(waiting_);
      }
      for (const Operation& operation : taken) {
        if (!operation) return;
        worker_.run([&] {
          worker_.dawdle();
          operation(worker_);
        });
      }
    }
  }

  Worker worker_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Operation> waiting_;
  std::thread thread_;
};

}  // namespace fsdp::test
