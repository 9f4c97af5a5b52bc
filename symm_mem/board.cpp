#include "symm_mem/board.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <bit>
#include <cstring>
#include <thread>

#include "symm_mem/descriptor.hpp"

namespace fsdp {
namespace {

template <size_t Size>
void writeText(std::array<char, Size>& to, const std::string& text) {
  to[text.copy(to.data(), Size - 1)] = '\0';
}

template <size_t Size>
std::string readText(const std::array<char, Size>& from) {
  return {from.data(), strnlen(from.data(), Size)};
}

// Process numbers mean something only to processes that share this.
uint64_t pidNamespace() {
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

// Unlike kill(pid, 0), this sees the death of a process that its parent has not yet reaped.
bool hasEnded(pid_t pid) {
  const Descriptor process(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  if (process.get() < 0) return errno == ESRCH;
  pollfd ended{.fd = process.get(), .events = POLLIN, .revents = 0};
  return poll(&ended, 1, 0) > 0;
}

}  // namespace

// The atomics keep their default order: only failedBy is read by every call, and a load is cheap.
struct Board::Entry {
  std::atomic<int32_t> failedBy;  // one more than the rank that failed first; any rank writes it
  std::atomic<uint32_t> left;
  std::atomic<uint64_t> pin;
  std::atomic<uint64_t> pidNamespace;
  std::atomic<pid_t> pid;
  std::array<char, 4096> failure;
  std::array<char, 56 << 10> note;
};

Board::Board(Provider& hostMemory, Rendezvous& rendezvous)
    : rendezvous_(rendezvous),
      rank_(rendezvous.rank()),
      size_(rendezvous.size()),
      window_(hostMemory, rendezvous, sizeof(Entry)) {
  entryOf(rank_).pidNamespace = pidNamespace();
  entryOf(rank_).pid = getpid();
}

Board::~Board() {
  // A forked child shares the memory, but does not speak for the rank.
  if (entryOf(rank_).pid == getpid()) entryOf(rank_).left = 1;
}

Board::Entry& Board::entryOf(int rank) const {
  return *reinterpret_cast<Entry*>(window_.of(rank));
}

void Board::fail(const std::string& message) {
  if (failing_.exchange(true)) {
    while (!failed()) std::this_thread::yield();  // another thread is about to mark it
    return;
  }
  writeText(entryOf(rank_).failure, message);
  for (int rank = 0; rank < size_; ++rank) {
    int32_t nobody = 0;
    entryOf(rank).failedBy.compare_exchange_strong(nobody, rank_ + 1);
  }
}

bool Board::failed() const {
  return entryOf(rank_).failedBy != 0;
}

std::string Board::failure() const {
  const int author = entryOf(rank_).failedBy - 1;
  return author >= 0 && author < size_ ? readText(entryOf(author).failure) : std::string();
}

void Board::throwIfFailed() const {
  if (failed()) throw GroupFailure(failure());
}

std::optional<std::string> Board::whyGone(int peer) const {
  const Entry& entry = entryOf(peer);
  if (entry.left != 0) return rendezvous_.nameOf(peer) + " has destroyed the group or exited";
  const pid_t pid = entry.pid;
  if (pid != 0 && entry.pidNamespace == entryOf(rank_).pidNamespace && hasEnded(pid)) {
    return concat(rendezvous_.nameOf(peer), " (process ", pid, ") has died");
  }
  return std::nullopt;
}

void Board::pin(Pin pin, const std::string& note) {
  writeText(entryOf(rank_).note, note);
  entryOf(rank_).pin = std::bit_cast<uint64_t>(pin);
}

Board::Pin Board::pinOf(int rank) const {
  return std::bit_cast<Pin>(entryOf(rank).pin.load());
}

std::string Board::noteOf(int rank) const {
  return readText(entryOf(rank).note);
}

}  // namespace fsdp
