// Where a device's calls are staged, and their plans for each place. By the size of the call, that
// is packets, the small staging or the large one. The first two are in the channel's own window.
// The third is made at the first call that needs it, and several groups may share it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "coalescing/cuda/call_order.hpp"
#include "coalescing/plan.hpp"
#include "symm_mem/symmetric_window.hpp"

namespace fsdp {

// One rank's large staging. Each group that holds it maps it for its own peers, and their calls on
// it run in this rank's order of issue. Any thread may use it.
class StagingArea {
 public:
  bool exists();

 private:
  friend class DeviceStaging;

  std::mutex mutex_;
  std::shared_ptr<const Window> window_;
  size_t bytes_ = 0;
  std::optional<CallOrder> order_;
  const void* latestUser_ = nullptr;
  bool isInGraph_ = false;
  std::atomic<bool> spoilt_{false};
};

// It belongs to a channel, and one thread at a time calls it.
class DeviceStaging {
 public:
  // What a window needs ahead of the small staging, for calls of up to `packetBytes` in packets.
  static size_t controlBytes(int ranks, size_t packetBytes);

  // `smallStaging` has each rank's. The first two arguments outlive it.
  DeviceStaging(PlanCache& smallPlans, const SymmetricWindow& window,
                std::vector<std::byte*> smallStaging, size_t largeBytes, size_t packetBytes);

  // These three are the same on all ranks.
  bool fitsPackets(const CallShape& shape) const;
  bool wantsLarge(const CallShape& shape) const;
  bool hasLarge() const { return large_.has_value(); }
  PlanCache& plans(StagingKind kind);

  // Collective. Returns how many bytes it added to the area. Throws Unavailable on all ranks alike.
  size_t mapLarge(std::shared_ptr<StagingArea> area, Device& device, Provider& provider,
                  Rendezvous& rendezvous);
  // Runs `enqueue` so that its work has the large staging to itself. Throws Unavailable.
  void withLarge(StreamHandle stream, uint64_t capture, const std::function<void()>& enqueue);
  // From any thread. After the group's failure, its peers may write there at any time.
  void spoilLarge();

  // Fills in the peers' control areas, and for the second also where the call is staged.
  void locateControls(bool replayed, KernelArguments& arguments) const;
  void locate(StagingKind kind, const CallShape& shape, KernelArguments& arguments) const;

 private:
  const Topology topology_;
  const SymmetricWindow& window_;
  const std::vector<std::byte*> small_;
  const size_t packetCellBytes_;
  const size_t packetBytes_;
  PlanCache packetPlans_;
  PlanCache& smallPlans_;
  PlanCache largePlans_;
  std::shared_ptr<StagingArea> area_;
  std::optional<SymmetricWindow> large_;
  std::atomic<StagingArea*> mappedArea_{nullptr};  // the same, for other threads
};

}  // namespace fsdp
