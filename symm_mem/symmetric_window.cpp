#include "symm_mem/symmetric_window.hpp"

#include "symm_mem/error.hpp"

namespace fsdp {

SymmetricWindow::SymmetricWindow(Provider& provider, Rendezvous& rendezvous, size_t bytes)
    : mappings_(rendezvous.size()) {
  const auto handles = rendezvous.allSucceed([&] {
    Window window = provider.allocate(bytes);
    mappings_[rendezvous.rank()] = std::move(window.memory);
    return window.handle;
  });
  rendezvous.allSucceed([&] {
    for (int peer = 0; peer < rendezvous.size(); ++peer) {
      if (peer == rendezvous.rank()) continue;
      try {
        mappings_[peer] = provider.map(handles[peer]);
      } catch (const Unavailable& error) {
        throw Unavailable(
            concat("the memory of ", rendezvous.nameOf(peer), " cannot be mapped: ", error.what()));
      }
      if (mappings_[peer]->bytes() < bytes) {
        throw Unavailable(concat("the window of ", rendezvous.nameOf(peer), " has ",
                                 mappings_[peer]->bytes(), " bytes, not ", bytes));
      }
    }
    return std::string();
  });
}

}  // namespace fsdp
