// What an engine must know of a call to compare it between ranks, and to name it if it is stuck.
#pragma once

#include "backend/request.hpp"

namespace fsdp {

struct Delegation;

struct Description {
  std::string text;  // a line for the call, then one for each thing that must agree
  // Whether some ranks may finish long before others. The same on all ranks if the text is.
  bool isBulky = false;
  // What must agree too, if it runs on the stock backend.
  std::string onStock{};
};

struct Turn {
  enum class Kind : uint8_t { Ours, SizedForStock, AllToAll, Delegated, MonitoredBarrier };

  Kind kind;
  std::string_view name;
  // Instead of the group's, on the host. On CUDA it can only lengthen that.
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  // Without it, the name is all that is compared.
  std::function<Description()> describe{};
  // Whether a rank can finish it before all have begun.
  bool isRooted = false;
};

// A line for the description of a call that runs on the stock backend, if it needs one.
std::string_view interfaceOf(const Request& request);

// These refer to their first argument.
Turn turnOf(const Request& request, int ranks, bool sizedForStock,
            std::chrono::milliseconds timeout);
Turn turnOf(const Delegation& delegation, int ranks);

}  // namespace fsdp
