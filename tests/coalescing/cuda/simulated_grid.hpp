// Runs the real kernel on the host: each block on a thread of its own, and in each of a block's
// phases its threads one after another.
#pragma once

#include "coalescing/cuda/control.hpp"
#include "tests/coalescing/cuda/simulated_queue.hpp"

namespace fsdp::test {

constexpr int kBlockThreads = 2 * kWarpThreads;

// Returns when all blocks have ended. A trap, or a wait that outlasts its bound, raises `fault`.
void runGrid(const KernelArguments& arguments, int blocks, Worker& worker, Fault& fault,
             std::mutex* baton);

}  // namespace fsdp::test
