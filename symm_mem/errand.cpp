#include "symm_mem/errand.hpp"

#include <condition_variable>
#include <list>

#include "symm_mem/fork.hpp"
#include "symm_mem/thread.hpp"

namespace fsdp {

struct Errand::State {
  std::function<void()> body;
  std::exception_ptr error;
  std::mutex mutex;  // for the members below
  std::condition_variable changed;
  bool ended = false;
  bool abandoned = false;
};

class Errand::Runners {
 public:
  void start(std::shared_ptr<State> errand) {
    std::list<std::shared_ptr<State>> entry{std::move(errand)};  // so that nothing throws later
    {
      const std::lock_guard lock(mutex_);
      if (free_ == 0) {
        startThread([this] { serve(); }).detach();
      } else {
        --free_;
      }
      waiting_.splice(waiting_.end(), entry);
    }
    wanted_.notify_one();
  }

 private:
  void serve() {
    pthread_setname_np(pthread_self(), "fsdp_errand");
    for (;;) run(*next());
  }

  std::shared_ptr<State> next() {
    std::unique_lock lock(mutex_);
    wanted_.wait(lock, [&] { return !waiting_.empty(); });
    std::shared_ptr<State> errand = std::move(waiting_.front());
    waiting_.pop_front();
    return errand;
  }

  void run(State& errand) {
    try {
      errand.body();
    } catch (const std::exception&) {
      errand.error = std::current_exception();
    }
    std::unique_lock lock(errand.mutex);
    if (errand.abandoned) errand.body = nullptr;  // before we are free, as this too may wait
    {
      // Before the caller hears of the end, so that its next errand needs no new thread.
      const std::lock_guard all(mutex_);
      ++free_;
    }
    errand.ended = true;
    lock.unlock();
    errand.changed.notify_one();
  }

  std::mutex mutex_;  // for the members below
  std::condition_variable wanted_;
  std::list<std::shared_ptr<State>> waiting_;
  size_t free_ = 0;
};

Errand::Errand(std::function<void()> body) : state_(std::make_shared<State>()) {
  requireRoomForThread();  // even an old one may be new to the body's libraries
  state_->body = std::move(body);
  perProcess<Runners>().start(state_);
}

Errand::~Errand() {
  const std::lock_guard lock(state_->mutex);
  state_->abandoned = !state_->ended;
  if (state_->abandoned) return;
  state_->body = nullptr;
  state_->error = nullptr;
}

bool Errand::endsWithin(std::chrono::milliseconds time) const {
  std::unique_lock lock(state_->mutex);
  return state_->changed.wait_for(lock, time, [&] { return state_->ended; });
}

void Errand::rethrow() const {
  if (state_->error) std::rethrow_exception(state_->error);
}

}  // namespace fsdp
