// Runs the fast path against known values, before a group trusts it with the user's.
#pragma once

#include <functional>

#include "backend/request.hpp"

namespace fsdp {

// Collective. `run` takes one call through the channel. Returns what was wrong; empty if nothing.
std::string selfTest(at::Device device, int rank, int ranks, int64_t shardElements,
                     const std::function<void(const Call&)>& run);

}  // namespace fsdp
