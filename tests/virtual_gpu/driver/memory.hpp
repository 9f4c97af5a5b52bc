// Which addresses a GPU can reach, whose memory they are, and how much of it is in use. Device
// memory is host memory. Any thread may call these.
#pragma once

#include <span>

#include "tests/virtual_gpu/driver/process.hpp"
#include "tests/virtual_gpu/model/races.hpp"

namespace vgpu {

constexpr size_t kGranule = 2 << 20;
// Fresh memory holds garbage, but only here: touching all of it would cost more than the tests.
constexpr size_t kPoisonedBytes = 64 << 10;

size_t memoryCapacity();

// Counts against a GPU's capacity while it lives. Only this process's allocations count.
class Charge {
 public:
  Charge(int gpuIndex, size_t bytes);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge();

 private:
  int gpuIndex_;
  size_t bytes_;
};

struct Usage {
  size_t bytes = 0;
  size_t peak = 0;
};
Usage usageOf(int gpuIndex);
void resetPeaks();
// Gives back shared memory that its last importer has now let go of.
void reclaimSharedMemory();

struct Region {
  enum class Kind : uint8_t { Device, StreamOrdered, Mapped, Pinned, Registered };

  bool onHost() const { return kind >= Kind::Pinned; }

  char* start;
  size_t bytes;
  Kind kind;
  int ordinal;   // of the device that was current
  int gpuIndex;  // in the machine, of the GPU that has the memory
  std::shared_ptr<void> backing;
};

void addRegion(const Region& region);
// The one that holds the byte.
std::optional<Region> regionAt(const void* data);
void removeRegion(const Region& region);
Locality localityOf(const Region& region, const Gpu& from);

struct Range {
  const void* data;
  size_t bytes;
  Access access;
};

// Counts what a running operation touches and checks it. A race ends the process. An address that
// the GPU cannot reach faults the device, and gives false.
bool declare(Execution& execution, std::span<const Range> ranges, const std::string& name);
inline bool declare(Execution& execution, std::initializer_list<Range> ranges) {
  return declare(execution, ranges, execution.name);
}
// For a block that an allocator takes back. Whichever thread saw work on it finish may have been
// the one to free it, so that work cannot race with its next owner's.
void blockFreed(const void* data, size_t bytes);
void faultDevice(Execution& execution, const std::string& cause);

}  // namespace vgpu
