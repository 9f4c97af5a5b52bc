#include "symm_mem/host_provider.hpp"

#include "symm_mem/error.hpp"
#include "symm_mem/memfd_provider.hpp"
#include "symm_mem/ucx/provider.hpp"

namespace fsdp {
namespace {

std::string& ucxDirectory() {
  static std::string directory;
  return directory;
}

HostProvider choose() {
  try {
    return {*openUcxProvider(ucxDirectory()).release(), "ucx"};
  } catch (const Unavailable& error) {
    return {*new MemfdProvider, concat("memfd (", error.what(), ")")};
  }
}

}  // namespace

void setUcxDirectory(std::string directory) {
  ucxDirectory() = std::move(directory);
}

const HostProvider& hostProvider() {
  static const auto* chosen = new HostProvider(choose());
  return *chosen;
}

}  // namespace fsdp
