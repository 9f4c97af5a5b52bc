#include "coalescing/cuda/tables.hpp"

namespace fsdp {
namespace {

constexpr size_t kArenaBytes = size_t{2} << 20;
static_assert(sizeof(Step) % 8 == 0 && sizeof(PeerRead) % 8 == 0);

// Never zero, so that even an empty batch takes room and its entry is dropped some day.
size_t bytesOf(const Batch& batch) {
  size_t bytes = 0;
  for (const Schedule& schedule : batch.schedules) {
    bytes += std::span(schedule.steps).size_bytes() + std::span(schedule.peerReads).size_bytes();
  }
  return std::max(bytes, sizeof(Step));
}

}  // namespace

DeviceTables::~DeviceTables() {
  for (std::byte* data : {arena_, peerWindows_}) {
    if (data != nullptr) device_.free(data, home_);
  }
  for (std::byte* data : lastingMemory_) device_.free(data, home_);
}

const DeviceTables::Schedules& DeviceTables::schedulesOf(const std::shared_ptr<const Plan>& plan,
                                                         const Batch& batch, StreamHandle stream) {
  if (const auto known = entries_.find(&batch); known != entries_.end()) {
    return known->second.schedules;
  }
  const size_t bytes = bytesOf(batch);
  makeRoom(bytes, stream);
  Entry entry{plan, upload(batch, arena_ + usedBytes_, stream)};
  usedBytes_ += bytes;
  return (entries_[&batch] = std::move(entry)).schedules;
}

const DeviceTables::Schedules& DeviceTables::lastingSchedulesOf(const Plan& plan, size_t batch,
                                                                StreamHandle stream) {
  std::tuple key{plan.description, plan.stagingBytes, batch,
                 std::to_array(plan.batches[batch].inputTypes.words)};
  if (const auto known = lasting_.find(key); known != lasting_.end()) return known->second;
  lastingMemory_.push_back(device_.allocate(bytesOf(plan.batches[batch]), stream));
  const Schedules schedules = upload(plan.batches[batch], lastingMemory_.back(), stream);
  return lasting_[std::move(key)] = schedules;
}

DeviceTables::Schedules DeviceTables::upload(const Batch& batch, std::byte* to,
                                             StreamHandle stream) {
  std::vector<std::byte> image;
  const auto append = [&]<class Item>(const std::vector<Item>& items) {
    const auto* onDevice = reinterpret_cast<const Item*>(to + image.size());
    const auto raw = std::as_bytes(std::span(items));
    image.insert(image.end(), raw.begin(), raw.end());
    return onDevice;
  };
  Schedules schedules{};
  for (size_t route = 0; route < kRouteCount; ++route) {
    const Schedule& schedule = batch.schedules[route];
    schedules[route] = {append(schedule.steps), append(schedule.peerReads),
                        static_cast<uint32_t>(schedule.steps.size()),
                        static_cast<uint32_t>(schedule.peerReads.size())};
  }
  device_.upload(to, image.data(), image.size(), stream);
  return schedules;
}

void DeviceTables::makeRoom(size_t bytes, StreamHandle stream) {
  if (usedBytes_ + bytes < arenaBytes_) return;
  entries_.clear();
  usedBytes_ = 0;
  if (bytes < arenaBytes_) return;
  const size_t larger = std::max(kArenaBytes, 2 * bytes);
  std::byte* replacement = device_.allocate(larger, stream);
  if (arena_ != nullptr) device_.free(arena_, stream);
  arena_ = replacement;
  arenaBytes_ = larger;
}

const MappedWindow* DeviceTables::peerWindows(std::span<const MappedWindow> filledRows,
                                              StreamHandle stream) {
  if (peerWindows_ == nullptr) {
    const std::vector<MappedWindow> unmapped(size_t{kMaxPoolWindows} * kMaxDeviceRanks);
    const size_t bytes = std::span(unmapped).size_bytes();
    peerWindows_ = device_.allocate(bytes, stream);
    device_.upload(peerWindows_, unmapped.data(), bytes, stream);
  }
  if (!peerWindowsFresh_) {
    device_.upload(peerWindows_, filledRows.data(), filledRows.size_bytes(), stream);
    peerWindowsFresh_ = true;
  }
  return reinterpret_cast<const MappedWindow*>(peerWindows_);
}

}  // namespace fsdp
