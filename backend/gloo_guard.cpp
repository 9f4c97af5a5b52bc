#include "backend/gloo_guard.hpp"

#include <c10/util/ScopeExit.h>

#include <future>
#include <set>

#include "backend/gloo_tree.hpp"
#include "backend/interrupts.hpp"
#include "backend/job.hpp"
#include "symm_mem/error.hpp"
#include "symm_mem/process.hpp"

namespace fsdp {
namespace {

// Gloo does not wake a wait whose bytes were on their way when the connection closed.
constexpr std::chrono::milliseconds kLastChance{300};
// Gloo has a set of connections for each interface, and picks one by the tag.
constexpr int kMostInterfaces = 16;

thread_local const GlooGuard* currentGuard = nullptr;

// Gloo's messages begin with a place in its source, and go on with general advice.
std::string gistOf(std::string error) {
  if (error.starts_with('[')) error.erase(0, error.find("] ") + 2);
  return "Gloo: " + error.substr(0, std::min(error.find(". "), error.find('\n')));
}

// Gloo has no abort, but closes every connection when a wait times out. A receive from a peer that
// has gone does not get that far, so this tries all that even a large group has connected.
void sever(c10d::Backend& gloo) {
  const c10::impl::ExcludeDispatchKeyGuard plainTensors(c10::python_ks);
  char byte = 0;
  Tensors unused{at::from_blob(&byte, {1}, at::kByte)};
  const int ranks = gloo.getSize();
  std::set<int> peers;
  for (int distance = 1; distance < ranks; distance *= 2) {
    peers.insert(
        {(gloo.getRank() + distance) % ranks, (gloo.getRank() + ranks - distance) % ranks});
  }
  for (int tag = kSeveringTag; tag < kSeveringTag + kMostInterfaces; ++tag) {
    for (const int peer : peers) {
      try {
        gloo.recv(unused, peer, tag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      }
    }
  }
}

[[noreturn]] void loseConnection(c10d::Backend& gloo, Health& health, const std::string& title,
                                 const std::exception& error) {
  // First, so that the ranks that wait for us come to the roll call too.
  sever(gloo);
  health.loseConnection(title, gistOf(error.what()));
  throw GroupFailure(health.failure());
}

std::string nameOf(std::optional<int> peer) {
  return peer ? concat("rank ", *peer) : "any rank";
}

std::string titleOf(std::string_view name, std::optional<int> peer) {
  return concat(name, " with ", nameOf(peer));
}

class Transfer : public c10d::Work {
 public:
  Transfer(WorkPtr transfer, std::string_view name, std::optional<int> peer, BackendPtr gloo,
           std::shared_ptr<Health> health)
      : c10d::Work(gloo->getRank(), transfer->retrieveOpType()),
        transfer_(std::move(transfer)),
        name_(name),
        peer_(peer),
        gloo_(std::move(gloo)),
        health_(std::move(health)) {}

  int sourceRank() const override { return transfer_->sourceRank(); }
  uint64_t getSequencenumber() const override { return transfer_->getSequencenumber(); }
  FuturePtr getFutureResult() override { return transfer_->getFutureResult(); }
  void abort() override { transfer_->abort(); }

  bool wait(std::chrono::milliseconds timeout) override {
    // A second wait in Gloo would never return.
    if (isCompleted()) return c10d::Work::wait(kNoTimeout);
    const auto arrived = std::make_shared<bool>(false);
    try {
      preferInterrupt([&] { runBody([&] { awaitInGloo(timeout, arrived); }); });
    } catch (const c10::Error&) {
      finishAndThrow(std::current_exception());
    }
    if (!*arrived) return false;
    finish();
    return c10d::Work::wait(kNoTimeout);
  }

 private:
  void awaitInGloo(std::chrono::milliseconds timeout, const std::shared_ptr<bool>& arrived) {
    const auto whyStopNow = [&, start = Clock::now()] {
      const auto limit = timeout > kNoTimeout ? timeout : health_->timeout();
      if (std::chrono::floor<std::chrono::milliseconds>(Clock::now() - start) >= limit) {
        health_->fail(concat("rank ", rank_, " timed out after ", limit.count(), " ms waiting for ",
                             nameOf(peer_), " in ", name_));
      }
      noticeInterrupt(*health_);
      return health_->failure();
    };
    static std::atomic<uint64_t> waits{0};
    const uint64_t number = ++waits;
    health_->begin({Series::Transfers, number, titleOf(name_, peer_), kUnlimited, false, peer_});
    const auto end = c10::make_scope_exit([&] { health_->end(Series::Transfers, number); });
    GlooGuard(gloo_, health_, whyStopNow)
        .run({[transfer = transfer_, arrived] { *arrived = transfer->wait(kUnlimited); },
              titleOf(name_, peer_), [&] { transfer_->abort(); }});
  }

  const WorkPtr transfer_;
  const std::string_view name_;
  const std::optional<int> peer_;
  const BackendPtr gloo_;
  const std::shared_ptr<Health> health_;
};

}  // namespace

GlooGuard::GlooGuard(BackendPtr gloo, std::shared_ptr<Health> health, WhyStop whyStop)
    : gloo_(std::move(gloo)), health_(std::move(health)), whyStop_(std::move(whyStop)) {}

void GlooGuard::run(Wait wait) const {
  // It holds Gloo, whose destructor would wait for it. Some of Gloo's waits end with a copy.
  std::packaged_task<void()> task([run = std::move(wait.run), gloo = gloo_] {
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    run();
  });
  std::future<void> done = task.get_future();
  std::thread waiter;
  try {
    waiter = std::thread(std::move(task));
  } catch (const std::system_error& error) {
    health_->fail(concat("rank ", health_->rank(), " could not start a thread: ", error.what()));
    throw GroupFailure(health_->failure());
  }
  const auto endsWithin = [&](std::chrono::milliseconds time) {
    return done.wait_for(time) == std::future_status::ready;
  };
  while (!endsWithin(kInterruptInterval)) {
    const std::string reason = whyStop_();
    if (reason.empty()) continue;
    health_->fail(reason);
    if (wait.cancel) wait.cancel();
    endsWithin(kLastChance) ? waiter.join() : waiter.detach();
    throw GroupFailure(health_->failure());
  }
  waiter.join();
  try {
    done.get();
  } catch (const CallRejected&) {
    throw;
  } catch (const GroupFailure&) {
    throw;
  } catch (const std::runtime_error& error) {  // the transport's; PyTorch's are no runtime_error
    loseConnection(*gloo_, *health_, wait.title, error);
  }
}

GlooGuard::Scope::Scope(const GlooGuard* guard) : outer_(std::exchange(currentGuard, guard)) {}

GlooGuard::Scope::~Scope() {
  currentGuard = outer_;
}

void waitInStock(std::function<void()> wait) {
  if (currentGuard == nullptr) return wait();
  currentGuard->run({std::move(wait)});
}

void awaitStock(const WorkPtr& work) {
  if (work) waitInStock([work] { work->wait(); });
}

std::shared_ptr<Health> makeHealth(const BackendPtr& gloo, std::shared_ptr<KeyValueStore> store) {
  const c10::impl::ExcludeDispatchKeyGuard plainTensors(c10::python_ks);
  Health::Setup setup{std::move(store), gloo->getRank(), gloo->getSize()};
  const auto processes = GlooTree(gloo, kCallsTag).gather(thisProcess(), kNoTimeout);
  for (int peer = 0; peer < setup.size; ++peer) {
    if (peer != setup.rank && canWatch(processes[peer])) setup.neighbours[peer] = processes[peer];
  }
  auto health = std::make_shared<Health>(std::move(setup));
  health->listen(gloo.get(), [gloo](const std::string&) { sever(*gloo); });
  return health;
}

WorkPtr guardTransfer(const std::function<WorkPtr()>& begin, std::string_view name,
                      std::optional<int> peer, const BackendPtr& gloo,
                      const std::shared_ptr<Health>& health) {
  WorkPtr transfer;
  try {
    transfer = begin();
  } catch (const std::runtime_error& error) {
    runBody([&] { loseConnection(*gloo, *health, titleOf(name, peer), error); });
  }
  return c10::make_intrusive<Transfer>(std::move(transfer), name, peer, gloo, health);
}

}  // namespace fsdp
