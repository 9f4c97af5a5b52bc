// Takes the place of provider.cpp in a build without UCX.
#include "symm_mem/error.hpp"
#include "symm_mem/ucx/provider.hpp"

namespace fsdp {

std::unique_ptr<Provider> openUcxProvider(const std::string& /*directory*/) {
  throw Unavailable("this build has no UCX");
}

}  // namespace fsdp
