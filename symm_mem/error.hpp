// The exceptions of the two lower layers. Each kind tells the caller what is still usable.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace fsdp {

// The fast path cannot run here. Nothing has moved, and the stock backend can take over.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Every rank gave up the same call before it moved data. The group stays usable.
struct CallRejected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A rank timed out, died or aborted. The group is lost.
struct GroupFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// "rank 3" or "ranks 1, 3".
template <class Ranks>
std::string nameRanks(const Ranks& ranks) {
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  const char* separator = " ";
  for (const int rank : ranks) {
    text += separator + std::to_string(rank);
    separator = ", ";
  }
  return text;
}

}  // namespace fsdp
