// Shares copy and reduce steps among a kernel's warps. Small steps go to different warps, so a list
// of many tensors runs as wide as one large tensor.
#pragma once

#include "coalescing/cuda/mixed_run.hpp"

namespace fsdp {

class WarpSteps {
 public:
  // Fewer bytes than this are not worth another warp.
  static constexpr uint64_t kShareBytes = 2048;

  FSDP_HOST_DEVICE WarpSteps(const KernelArguments& arguments, const BlockState& state, int thread,
                             int threads)
      : arguments_(arguments),
        state_(state),
        thread_(thread),
        turn_(thread / kWarpThreads),
        warps_(threads / kWarpThreads) {}

  FSDP_HOST_DEVICE void run(const Step& step) {
    const uint64_t granule = kShareBytes / sizeOf(step.from.type);
    const uint64_t granules = (step.count + granule - 1) / granule;
    // Side by side, the threads sweep memory in order, which DRAM serves best.
    const bool together = step.run == 0 && granules >= warps_;
    const uint64_t share = together ? step.count : (granules + warps_ - 1) / warps_ * granule;
    const uint64_t begin = together ? 0 : turn_ * share;
    if (begin < step.count) {
      const uint32_t width = together ? warps_ * kWarpThreads : kWarpThreads;
      runShare(step, begin, step.count - begin < share ? step.count : begin + share,
               {thread_ % width, width});
    }
    // The next step begins with the first warp that this one left idle.
    if (granules < warps_) turn_ = (turn_ + warps_ - static_cast<uint32_t>(granules)) % warps_;
  }

 private:
  FSDP_HOST_DEVICE void runShare(const Step& step, uint64_t begin, uint64_t end, Team team) const {
    Arithmetic arithmetic;
    if (step.kind == StepKind::Reduce) {
      arithmetic = {arguments_.reduction, arguments_.accumulate, arguments_.size,
                    arguments_.scales[step.segment].read(), state_.factors};
      if (arguments_.mixed && typesDiffer(state_.inputTypes, arguments_.size, step.segment)) {
        return MixedRun::reduce(step, state_, arithmetic, begin, end, team);
      }
    }
    const bool copies = step.kind == StepKind::Copy && step.to.type == step.from.type;
    const bool vectorised = copies || (isSmallFloat(step.from.type) && isSmallFloat(step.to.type));
    if (!vectorised || hasShortRuns(step)) {
      for (uint64_t index = begin + team.lane; index < end; index += team.width) {
        moveScalar(runAt(step, index, 1), arithmetic, copies);
      }
      return;
    }
    for (uint64_t index = begin; index < end;) {
      const uint64_t contiguous = step.contiguousFrom(index);
      const WarpRun run = runAt(step, index, contiguous < end - index ? contiguous : end - index);
      if (copies) {
        copyRun(run, team);
      } else {
        reduceRun(run, arithmetic, team);
      }
      index += run.count;
    }
  }

  FSDP_HOST_DEVICE static void moveScalar(const WarpRun& run, const Arithmetic& arithmetic,
                                          bool copies) {
    if (!copies) {
      withSumType(run.sourceType, run.toType,
                  [&](auto sum) { reduceScalar<decltype(sum)>(run, arithmetic, 0); });
    } else if (run.to != run.own) {
      for (size_t byte = 0; byte < sizeOf(run.toType); ++byte) run.to[byte] = run.own[byte];
    }
  }

  FSDP_HOST_DEVICE WarpRun runAt(const Step& step, uint64_t index, uint64_t count) const {
    const uint64_t stridedIndex = step.stridedIndex(index);
    const auto offsetOf = [&](const Place& place) {
      return place.offset + (place.strided ? stridedIndex : index) * sizeOf(place.type);
    };
    return {state_.basesOf(step.to)[step.to.rank] + offsetOf(step.to),
            count,
            step.to.type,
            step.from.type,
            step.kind == StepKind::Reduce ? step.from.rank : 0,
            state_.basesOf(step.from)[step.from.rank] + offsetOf(step.from),
            state_.basesOf(step.peers) + (step.cellBytes != 0 ? step.peers.rank : 0),
            offsetOf(step.peers),
            step.cellBytes};
  }

  const KernelArguments& arguments_;
  const BlockState& state_;
  uint32_t thread_;
  uint32_t turn_;  // which of a step's shares is ours
  uint32_t warps_;
};

}  // namespace fsdp
