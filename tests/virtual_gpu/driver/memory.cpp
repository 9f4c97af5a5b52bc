#include "tests/virtual_gpu/driver/memory.hpp"

#include <sstream>

namespace vgpu {
namespace {

// As for the sanitizers.
constexpr int kRaceExitCode = 66;

struct State {
  std::mutex mutex;
  std::map<const char*, Region> regions;
  std::map<int, Usage> usage;
  RaceDetector races;
  const bool detectsRaces = setting("VGPU_RACES", 1) != 0;
};

State& state() {
  static auto* only = new State;
  return *only;
}

// Adds the range's bytes to the stream's counts. It may span several mappings.
bool count(Execution& execution, const Range& range) {
  const char* end = static_cast<const char*>(range.data) + range.bytes;
  for (const char* at = static_cast<const char*>(range.data); at < end;) {
    const auto region = regionAt(at);
    if (!region) return false;
    const char* next = std::min<const char*>(end, region->start + region->bytes);
    const Locality locality = localityOf(*region, execution.stream.gpu);
    auto& traffic = execution.stream.account().traffic[static_cast<size_t>(execution.engine)];
    traffic[static_cast<size_t>(locality)] += next - at;
    at = next;
  }
  return true;
}

}  // namespace

size_t memoryCapacity() {
  static const size_t bytes = static_cast<size_t>(setting("VGPU_MEMORY_MB", 80L << 10)) << 20;
  return bytes;
}

Charge::Charge(int gpuIndex, size_t bytes) : gpuIndex_(gpuIndex), bytes_(bytes) {
  reclaimSharedMemory();
  const std::lock_guard lock(state().mutex);
  Usage& usage = state().usage[gpuIndex];
  require(bytes <= memoryCapacity() - usage.bytes, "the device is full", Error::OutOfMemory);
  usage.bytes += bytes;
  usage.peak = std::max(usage.peak, usage.bytes);
}

Charge::~Charge() {
  const std::lock_guard lock(state().mutex);
  state().usage[gpuIndex_].bytes -= bytes_;
}

Usage usageOf(int gpuIndex) {
  reclaimSharedMemory();
  const std::lock_guard lock(state().mutex);
  return state().usage[gpuIndex];
}

void resetPeaks() {
  reclaimSharedMemory();
  const std::lock_guard lock(state().mutex);
  for (auto& [index, usage] : state().usage) usage.peak = usage.bytes;
}

void addRegion(const Region& region) {
  const std::lock_guard lock(state().mutex);
  state().regions.emplace(region.start, region);
}

std::optional<Region> regionAt(const void* data) {
  const auto* at = static_cast<const char*>(data);
  const std::lock_guard lock(state().mutex);
  const auto next = state().regions.upper_bound(at);
  if (next == state().regions.begin()) return std::nullopt;
  const Region& region = std::prev(next)->second;
  return at < region.start + region.bytes ? std::optional(region) : std::nullopt;
}

// The caller's copy keeps the backing alive, so that it is not destroyed under the lock.
void removeRegion(const Region& region) {
  state().races.forget(region.start, region.bytes);
  const std::lock_guard lock(state().mutex);
  state().regions.erase(region.start);
}

Locality localityOf(const Region& region, const Gpu& from) {
  if (region.onHost()) return Locality::Host;
  return region.gpuIndex == Process::get().indexOf(from) ? Locality::Local : Locality::Peer;
}

bool declare(Execution& execution, std::span<const Range> ranges, const std::string& name) {
  for (const Range& range : ranges) {
    if (range.bytes == 0) continue;
    if (!count(execution, range)) {
      std::ostringstream cause;
      cause << "an illegal memory access by " << name << ": " << range.bytes << " bytes at "
            << range.data;
      faultDevice(execution, cause.str());
      return false;
    }
    if (!state().detectsRaces) continue;
    if (const auto race =
            state().races.add(execution, name, range.data, range.bytes, range.access)) {
      // An error code could be caught, or never be looked at.
      fprintf(stderr, "virtual GPU %d: race: %s\n", execution.stream.gpu.settings.ordinal,
              race->c_str());
      _exit(kRaceExitCode);
    }
  }
  return true;
}

void blockFreed(const void* data, size_t bytes) {
  const Clock finished = Process::get().host.observed();
  state().races.forget(data, bytes, &finished);
}

void faultDevice(Execution& execution, const std::string& cause) {
  Gpu& gpu = execution.stream.gpu;
  if (!gpu.fault.raised())
    fprintf(stderr, "virtual GPU %d: %s\n", gpu.settings.ordinal, cause.c_str());
  gpu.fault.raise(cause);
}

}  // namespace vgpu
