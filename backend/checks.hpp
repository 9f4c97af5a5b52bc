// Checks of a call's arguments. They need no peer and change nothing. Each raises a ValueError that
// names the tensor and the cause.
#pragma once

#include "backend/exchange.hpp"
#include "backend/request.hpp"

namespace fsdp {

void checkRequest(const Request& request, int rank, int ranks);
void checkExchange(const Exchange& exchange, int ranks);
void checkRegistration(const Tensors& tensors);

}  // namespace fsdp
