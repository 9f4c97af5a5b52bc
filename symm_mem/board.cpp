#include "symm_mem/board.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <thread>

#include "symm_mem/error.hpp"
#include "symm_mem/process.hpp"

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

}  // namespace

// The atomics keep their default order: only failedBy is read by every call, and a load is cheap.
struct Board::Entry {
  std::atomic<int32_t> failedBy;  // one more than the rank that failed first; any rank writes it
  std::atomic<uint32_t> left;
  std::atomic<uint32_t> acknowledged;
  std::atomic<uint64_t> pin;
  std::atomic<uint64_t> process;
  std::array<char, 4096> failure;
  std::array<char, 56 << 10> note;
  Releases releases;
};

Board::Board(Provider& hostMemory, Rendezvous& rendezvous)
    : rendezvous_(rendezvous),
      rank_(rendezvous.rank()),
      size_(rendezvous.size()),
      window_(hostMemory, rendezvous, sizeof(Entry)),
      watch_(std::make_shared<const Rendezvous::Watch>(
          [this](const std::vector<int>& missing) { return whyNeverComes(missing); })) {
  entryOf(rank_).process = thisProcess();
  rendezvous.setWatch(watch_);
}

Board::~Board() {
  // A forked child shares the memory, but does not speak for the rank.
  if (entryOf(rank_).process == thisProcess()) entryOf(rank_).left = 1;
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

void Board::acknowledge() {
  entryOf(rank_).acknowledged = 1;
}

bool Board::allAcknowledged() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (entryOf(rank).acknowledged == 0 && !whyGone(rank)) return false;
  }
  return true;
}

std::optional<std::string> Board::whyGone(int peer) const {
  const Entry& entry = entryOf(peer);
  if (entry.left != 0) return rendezvous_.nameOf(peer) + " has destroyed the group or exited";
  if (const auto death = deathOf(entry.process)) return rendezvous_.nameOf(peer) + ' ' + *death;
  return std::nullopt;
}

std::string Board::noteStopped(const std::vector<int>& peers) const {
  std::string note;
  for (const int peer : peers) {
    note += noteIfStopped(rendezvous_.nameOf(peer), entryOf(peer).process);
  }
  return note;
}

std::string Board::whyNeverComes(const std::vector<int>& missing) const {
  if (failed()) return failure();
  for (const int peer : missing) {
    if (const auto gone = whyGone(peer)) {
      return concat(*gone, ", while ", rendezvous_.nameOf(rank_),
                    " waited for it to set up shared memory");
    }
  }
  return {};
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

Board::Releases& Board::releasesOf(int rank) const {
  return entryOf(rank).releases;
}

}  // namespace fsdp
