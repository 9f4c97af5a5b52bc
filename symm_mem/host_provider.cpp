#include "symm_mem/host_provider.hpp"

#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <fstream>

#include "symm_mem/fork.hpp"
#include "symm_mem/memfd_provider.hpp"
#include "symm_mem/ucx/messenger.hpp"
#include "symm_mem/ucx_guard.hpp"

namespace fsdp {
namespace {

std::string& ucxDirectory() {
  static std::string directory;
  return directory;
}

// UCX's segments are files in /dev/shm, which containers cap: Docker at 64 MB. The pool would fill
// it, and leave nothing for data loaders. Anonymous files have no such cap.
void requireRoomyDevShm() {
  constexpr uint64_t kLeastShareOfMemory = 4;  // a quarter; left alone, it may take half
  const auto memoryBytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  struct statvfs shm {};
  if (statvfs("/dev/shm", &shm) != 0) throw Unavailable("there is no /dev/shm");
  const uint64_t shmBytes = uint64_t{shm.f_blocks} * shm.f_frsize;
  if (shmBytes != 0 && shmBytes < memoryBytes / kLeastShareOfMemory) {  // zero is no cap
    throw Unavailable(concat("/dev/shm holds only ", shmBytes >> 20, " MiB"));
  }
}

HostProvider choose() {
  // A child's copy of UCX has lost its thread, and perhaps holds its locks.
  static std::atomic<bool> ucxRuns = false;
  try {
    if (ucxRuns) throw Unavailable("this process was forked from one that uses UCX");
    requireRoomyDevShm();
    Provider& ucx = *openGuardedUcxProvider(ucxDirectory()).release();
    ucxRuns = true;
    return {ucx, "ucx"};
  } catch (const Unavailable& error) {
    return {*new MemfdProvider, concat("memfd (", error.what(), ")")};
  }
}

struct Choice {
  const HostProvider chosen = choose();
};

}  // namespace

void setUcxDirectory(std::string directory) {
  ucxDirectory() = std::move(directory);
}

std::unique_ptr<Messenger> openHostMessenger() {
  return openUcxMessenger(ucxDirectory());
}

const HostProvider& hostProvider() {
  return perProcess<Choice>().chosen;
}

void requireFreeMemory(size_t bytes) {
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (uint64_t kibibytes = 0; word == "MemAvailable:" && meminfo >> kibibytes) {
      if (bytes >> 10 > kibibytes) throw Unavailable("the machine has too little free memory");
      return;
    }
  }
}

}  // namespace fsdp
