// One window per rank, each mapped by all. Making it is collective; destroying it is not.
#pragma once

#include <memory>
#include <vector>

#include "symm_mem/rendezvous.hpp"
#include "symm_mem/window.hpp"

namespace fsdp {

class SymmetricWindow {
 public:
  // Throws Unavailable on every rank if any rank cannot allocate or map.
  // This rank's is `own`, if that is given.
  SymmetricWindow(Provider& provider, Rendezvous& rendezvous, size_t bytes,
                  std::shared_ptr<const Window> own = nullptr);

  std::byte* of(int rank) const {
    return (mappings_[rank] ? mappings_[rank] : own_->memory)->data();
  }
  const std::shared_ptr<const Window>& own() const { return own_; }

 private:
  std::shared_ptr<const Window> own_;
  std::vector<std::unique_ptr<Mapping>> mappings_;  // of the peers' windows
};

}  // namespace fsdp
