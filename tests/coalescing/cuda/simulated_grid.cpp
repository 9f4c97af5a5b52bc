#include "tests/coalescing/cuda/simulated_grid.hpp"

#include "coalescing/cuda/kernel.hpp"

namespace fsdp::test {
namespace {

// Unwinds a block of a device that has faulted.
struct Halt {};

class SimulatedBlock {
 public:
  struct Context {
    int index;
    int count;
    const uint32_t* abortWord;
    Worker& worker;
    Fault& fault;
    std::chrono::steady_clock::time_point deadline{};
    // The latest acquire load, which is what a pause waits to see change.
    const void* polled = nullptr;
    uint32_t seen = 0;
  };

  explicit SimulatedBlock(Context& context) : context_(&context) {}

  int index() const { return context_->index; }
  int count() const { return context_->count; }
  int threads() const { return kBlockThreads; }

  template <class Work>
  void each(Work work) const {
    context_->worker.dawdle();
    context_->deadline = std::chrono::steady_clock::now() + kLongestWait;
    // In a changing order, since a thread must not count on another within a phase.
    const uint32_t shuffle = context_->worker.draw() % kBlockThreads;
    for (uint32_t turn = 0; turn < kBlockThreads; ++turn) work(static_cast<int>(turn ^ shuffle));
  }

  template <class Work>
  bool all(Work work) const {
    bool result = true;
    each([&](int thread) { result &= work(thread); });
    return result;
  }

  template <class Word>
  Word acquire(const Word* at) const {
    const Word value = __atomic_load_n(at, __ATOMIC_ACQUIRE);
    context_->polled = at;
    context_->seen = static_cast<uint32_t>(value);
    return value;
  }

  template <class Word>
  void release(Word* at, Word value) const {
    storeAndWake(at, value, __ATOMIC_RELEASE);
  }

  template <class Word>
  void tell(Word* at, Word value) const {
    __atomic_store_n(at, value, __ATOMIC_RELAXED);
  }

  uint64_t nanoseconds() const {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  void pause() const {
    if (std::chrono::steady_clock::now() > context_->deadline) {
      context_->fault.raise("a kernel's wait hung");
    }
    if (context_->fault.raised()) throw Halt();
    // The kernel looks at the abort word once in many polls, which must then be quick.
    if (__atomic_load_n(context_->abortWord, __ATOMIC_RELAXED) != 0) return;
    context_->worker.rest([&] { napOn(context_->polled, context_->seen); });
  }

  [[noreturn]] void trap() const {
    context_->fault.raise("a kernel trapped");
    throw Halt();
  }

 private:
  Context* context_;
};

void runBlock(const KernelArguments& arguments, int index, int count, Worker& worker,
              Fault& fault) {
  BlockState state;
  poison(&state, sizeof state);  // shared memory begins as garbage
  SimulatedBlock::Context context{index, count, arguments.abortWord, worker, fault};
  try {
    Kernel(arguments, state, SimulatedBlock(context)).run();
  } catch (const Halt&) {
    return;  // the fault has its cause
  }
}

}  // namespace

void runGrid(const KernelArguments& arguments, int blocks, Worker& worker, Fault& fault,
             std::mutex* baton) {
  std::vector<std::jthread> others;
  for (int index = 1; index < blocks; ++index) {
    others.emplace_back([&, index, seed = worker.draw() ^ 0x5bd1e995U] {
      Worker own(fault, seed, baton);
      own.run([&] { runBlock(arguments, index, blocks, own, fault); });
    });
  }
  runBlock(arguments, 0, blocks, worker, fault);
  worker.rest([&] { others.clear(); });
}

}  // namespace fsdp::test
