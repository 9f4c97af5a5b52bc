// How ranks that share no memory find out, through the store, why a call cannot finish.
// A rank that gives up summons the others. Those that are stuck answer with their calls, the first
// summoner reads the answers and writes the verdict, and all take it. This happens once in a
// group's life. One thread calls it. Every method waits for the store, and throws what the store
// does.
#pragma once

#include "coalescing/health/attendance.hpp"

namespace fsdp {

class RollCall {
 public:
  RollCall(std::shared_ptr<KeyValueStore> store, int rank, int size);

  // Whether some rank has given up. One request.
  bool isSummoned();
  // Returns whether this rank is the first, and so has to judge.
  bool summon();
  void answer(const OpenCall& call);
  // Whether a peer is stuck in a call of this number with another description.
  bool findsMismatch(const OpenCall& call);

  // Reads every rank's answer. `complaint` says how this rank gave up on `call`.
  std::string judge(const std::string& complaint, const OpenCall& call);
  // Returns the verdict that stands, which is the first.
  std::string settle(const std::string& verdict);
  std::optional<std::string> verdict();

 private:
  std::shared_ptr<KeyValueStore> store_;
  int rank_;
  int size_;
};

}  // namespace fsdp
