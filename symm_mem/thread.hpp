// Starts the threads that a call may need when the process is already short of memory.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "symm_mem/error.hpp"

namespace fsdp {

// Throws Unavailable. It asks for some room first: a thread that reuses an old stack starts without
// any free memory, and the C library then ends the process at its first thread-local variable.
template <class Body>
std::thread startThread(Body body) try {
  constexpr size_t kHeadroomBytes = 1 << 20;
  void* room =
      mmap(nullptr, kHeadroomBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  munmap(room, kHeadroomBytes);
  return std::thread(std::move(body));
} catch (const std::system_error& error) {
  throw Unavailable(concat("no thread could be started: ", error.what()));
}

}  // namespace fsdp
