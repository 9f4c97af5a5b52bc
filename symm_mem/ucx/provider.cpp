#include "symm_mem/ucx/provider.hpp"

#include <functional>
#include <map>
#include <mutex>

#include "symm_mem/record.hpp"
#include "symm_mem/ucx/library.hpp"

namespace fsdp {
namespace {

// All that we use is this old. Asking for our headers' version makes an older library warn.
constexpr unsigned kLeastMinorVersion = 10;
constexpr const char* kName = "UCX";

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// Keeps alive the UCX object behind the memory: our own segment, or the key to a peer's.
class UcxMapping : public Mapping {
 public:
  UcxMapping(std::shared_ptr<void> owner, void* data, size_t bytes) : owner_(std::move(owner)) {
    data_ = static_cast<std::byte*>(data);
    bytes_ = bytes;
  }

 private:
  std::shared_ptr<void> owner_;
};

class UcxProvider : public Provider {
 public:
  explicit UcxProvider(const std::string& directory) : ucx_(directory) {
    openContext();
    openWorker();
  }

  Window allocate(size_t bytes) override {
    const std::lock_guard lock(mutex_);
    ucp_mem_map_params_t request{};
    request.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    request.length = bytes;
    request.flags = UCP_MEM_MAP_ALLOCATE;
    ucp_mem_h segment = nullptr;
    ucx_.check(ucx_.ucp_mem_map(context_.get(), &request, &segment),
               "/dev/shm may be full, as ucp_mem_map");
    std::shared_ptr<void> owner(segment, [this](ucp_mem_h unused) {
      const std::lock_guard unmapping(mutex_);
      ucx_.ucp_mem_unmap(context_.get(), unused);
    });

    ucp_mem_attr_t actual{};
    actual.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
    ucx_.check(ucx_.ucp_mem_query(segment, &actual), "ucp_mem_query");
    std::string handle = joinFields({kName, workerAddress_, packKey(segment),
                                     std::to_string(reinterpret_cast<uintptr_t>(actual.address)),
                                     std::to_string(bytes)});
    return {std::make_unique<UcxMapping>(std::move(owner), actual.address, bytes),
            std::move(handle)};
  }

  std::unique_ptr<Mapping> map(const std::string& handle) override {
    const auto fields = splitHandle(handle, kName, 5);
    const std::lock_guard lock(mutex_);
    ucp_rkey_h key = nullptr;
    ucx_.check(ucx_.ucp_ep_rkey_unpack(endpointTo(fields[1]), fields[2].data(), &key),
               "ucp_ep_rkey_unpack");
    std::shared_ptr<void> owner(key, [this](ucp_rkey_h unused) {
      const std::lock_guard unmapping(mutex_);
      ucx_.ucp_rkey_destroy(unused);
    });

    void* data = nullptr;
    ucx_.check(ucx_.ucp_rkey_ptr(key, std::stoull(fields[3]), &data), "ucp_rkey_ptr");
    return std::make_unique<UcxMapping>(std::move(owner), data, std::stoull(fields[4]));
  }

 private:
  void openContext() {
    ucp_config_t* read = nullptr;
    ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &read), "ucp_config_read");
    const Owned<ucp_config_t*> config(read, ucx_.ucp_config_release);
    // POSIX segments only: System V ones may be open to the owner's group, and heap memory
    // cannot be mapped at all.
    ucx_.check(ucx_.ucp_config_modify(read, "TLS", "posix"), "setting UCX's TLS");
    ucx_.check(ucx_.ucp_config_modify(read, "ALLOC_PRIO", "md:posix"), "setting UCX's ALLOC_PRIO");
    // The cache would hook mmap. Releases that lack the setting have no such cache.
    ucx_.ucp_config_modify(read, "RCACHE_ENABLE", "n");
    // We send no messages, and the default receive buffers would take 4 MiB of /dev/shm.
    ucx_.ucp_config_modify(read, "MM_SEG_SIZE", "256");

    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_RMA;
    ucp_context_h context = nullptr;
    ucx_.check(ucx_.ucp_init_version(UCP_API_MAJOR, kLeastMinorVersion, &features, read, &context),
               "ucp_init");
    context_ = {context, ucx_.ucp_cleanup};
  }

  void openWorker() {
    ucp_worker_params_t mode{};
    mode.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    mode.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    ucx_.check(ucx_.ucp_worker_create(context_.get(), &mode, &worker), "ucp_worker_create");
    worker_ = {worker, ucx_.ucp_worker_destroy};

    ucp_address_t* address = nullptr;
    size_t length = 0;
    ucx_.check(ucx_.ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
    workerAddress_.assign(reinterpret_cast<const char*>(address), length);
    ucx_.ucp_worker_release_address(worker, address);
  }

  std::string packKey(ucp_mem_h segment) const {
    void* packed = nullptr;
    size_t length = 0;
    ucx_.check(ucx_.ucp_rkey_pack(context_.get(), segment, &packed, &length), "ucp_rkey_pack");
    const Owned<void*> owner(packed, ucx_.ucp_rkey_buffer_release);
    return {static_cast<const char*>(packed), length};
  }

  // One endpoint per peer process serves all groups. The worker owns them.
  ucp_ep_h endpointTo(const std::string& address) {
    if (const auto known = endpoints_.find(address); known != endpoints_.end()) {
      return known->second;
    }
    ucp_ep_params_t target{};
    target.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    target.address = reinterpret_cast<const ucp_address_t*>(address.data());
    ucp_ep_h endpoint = nullptr;
    ucx_.check(ucx_.ucp_ep_create(worker_.get(), &target, &endpoint),
               "it may be on another node, as ucp_ep_create");
    return endpoints_[address] = endpoint;
  }

  UcxLibrary ucx_;
  // A worker takes one thread at a time. Recursive, as a failed call releases what it had made.
  std::recursive_mutex mutex_;
  Owned<ucp_context_h> context_;
  Owned<ucp_worker_h> worker_;
  std::string workerAddress_;
  std::map<std::string, ucp_ep_h> endpoints_;
};

}  // namespace

std::unique_ptr<Provider> openUcxProvider(const std::string& directory) {
  return std::make_unique<UcxProvider>(directory);
}

}  // namespace fsdp
