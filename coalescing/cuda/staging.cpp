#include "coalescing/cuda/staging.hpp"

#include "symm_mem/record.hpp"

namespace fsdp {
namespace {

// A window begins with kControls areas, each a DeviceControl and its slots for packets. Then come
// the cells in which a call in packets is staged.
constexpr size_t kPacketsOffset = roundUp(sizeof(DeviceControl), kCellAlignment);

size_t packetCellBytes(int ranks, size_t packetBytes) {
  return ranks == 1 ? 0 : roundUp((packetBytes + ranks - 1) / ranks, kCellAlignment);
}

uint32_t wordsFor(size_t cellBytes) {
  return PacketLayout::kHeaderWords + static_cast<uint32_t>(cellBytes / sizeof(uint32_t));
}

size_t controlAreaBytes(int ranks, size_t packetBytes) {
  const size_t slotBytes = wordsFor(packetCellBytes(ranks, packetBytes)) * sizeof(uint64_t);
  return kPacketsOffset + slotBytes * kHeaderSlots * ranks;
}

}  // namespace

bool StagingArea::exists() {
  const std::lock_guard lock(mutex_);
  return window_ != nullptr;
}

size_t DeviceStaging::controlBytes(int ranks, size_t packetBytes) {
  return kControls * controlAreaBytes(ranks, packetBytes) +
         ranks * packetCellBytes(ranks, packetBytes);
}

DeviceStaging::DeviceStaging(PlanCache& smallPlans, const SymmetricWindow& window,
                             std::vector<std::byte*> smallStaging, size_t largeBytes,
                             size_t packetBytes)
    : topology_(smallPlans.topology()),
      window_(window),
      small_(std::move(smallStaging)),
      packetCellBytes_(packetCellBytes(topology_.size, packetBytes)),
      packetBytes_(packetBytes),
      packetPlans_({topology_.rank, topology_.size,
                    packetCellBytes_ * kStagingSlots * topology_.size, StagingKind::Packets}),
      smallPlans_(smallPlans),
      largePlans_({topology_.rank, topology_.size, largeBytes, StagingKind::Large}) {}

bool DeviceStaging::fitsPackets(const CallShape& shape) const {
  return packetCellBytes_ > 0 && stagedBytes(shape.collective, shape.segments) <= packetCellBytes_;
}

// Up to there, a reduce-scatter never waits for a free slot of the small staging.
bool DeviceStaging::wantsLarge(const CallShape& shape) const {
  return topology_.size > 1 && largePlans_.topology().stagingBytes > topology_.stagingBytes &&
         stagedBytes(shape.collective, shape.segments) * topology_.size > topology_.stagingBytes;
}

PlanCache& DeviceStaging::plans(StagingKind kind) {
  if (kind == StagingKind::Packets) return packetPlans_;
  return kind == StagingKind::Large ? largePlans_ : smallPlans_;
}

size_t DeviceStaging::mapLarge(std::shared_ptr<StagingArea> area, Device& device,
                               Provider& provider, Rendezvous& rendezvous) {
  const std::lock_guard lock(area->mutex_);
  const bool isNew = area->window_ == nullptr;
  // Another group may have made some rank's area, and with less.
  Topology topology = largePlans_.topology();
  const auto sizes = rendezvous.allSucceed([&] {
    if (!area->order_) area->order_.emplace(device);
    return std::to_string(isNew ? topology.stagingBytes : area->bytes_);
  });
  for (const std::string& size : sizes) {
    topology.stagingBytes = std::min<size_t>(topology.stagingBytes, parseNumber(size));
  }
  area->window_ = large_.emplace(provider, rendezvous, topology.stagingBytes, area->window_).own();
  if (isNew) area->bytes_ = topology.stagingBytes;
  largePlans_ = PlanCache(topology);
  area->latestUser_ = nullptr;  // which may have had this address
  area_ = std::move(area);
  mappedArea_ = area_.get();
  return isNew ? topology.stagingBytes : 0;
}

void DeviceStaging::withLarge(StreamHandle stream, uint64_t capture,
                              const std::function<void()>& enqueue) {
  if (area_->spoilt_) throw Unavailable("a group with which it shares its staging has failed");
  const std::lock_guard lock(area_->mutex_);
  CallOrder& order = area_->order_.value();  // NOLINT(bugprone-unchecked-optional-access)
  // A channel orders its own calls. Any graph may be replayed next, though.
  const bool followsOwnCall = std::exchange(area_->latestUser_, this) == this;
  area_->isInGraph_ |= capture != 0;
  if (!followsOwnCall || area_->isInGraph_) order.enter(stream, capture);
  enqueue();
  order.leave(stream, capture);
}

void DeviceStaging::spoilLarge() {
  if (StagingArea* area = mappedArea_) area->spoilt_ = true;
}

void DeviceStaging::locateControls(bool replayed, KernelArguments& arguments) const {
  const size_t offset = replayed ? controlAreaBytes(topology_.size, packetBytes_) : 0;
  arguments.rank = topology_.rank;
  arguments.size = topology_.size;
  for (int rank = 0; rank < topology_.size; ++rank) {
    arguments.controls[rank] = reinterpret_cast<DeviceControl*>(window_.of(rank) + offset);
  }
}

void DeviceStaging::locate(StagingKind kind, const CallShape& shape,
                           KernelArguments& arguments) const {
  const int self = topology_.rank;
  if (kind != StagingKind::Packets) {
    for (int rank = 0; rank < topology_.size; ++rank) {
      // A gather of paired buffers has the large staging's plan, but does not need its memory.
      arguments.staging[rank] =
          kind == StagingKind::Large && large_ ? large_->of(rank) : small_[rank];
    }
    return;
  }
  const bool gathers = shape.collective == Collective::AllGather;
  arguments.packets = {kPacketsOffset, wordsFor(packetCellBytes_),
                       wordsFor(stagedBytes(shape.collective, shape.segments)), gathers};
  // So that what the schedule sends to a peer, or takes from it, is in that peer's cell here.
  std::byte* cells = window_.of(self) + kControls * controlAreaBytes(topology_.size, packetBytes_);
  for (int rank = 0; rank < topology_.size; ++rank) {
    arguments.staging[rank] =
        cells + (gathers ? rank : rank - self) * static_cast<ptrdiff_t>(packetCellBytes_);
  }
}

}  // namespace fsdp
