// A key-value store for processes that share a folder.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "symm_mem/rendezvous.hpp"

namespace fsdp::bench {

class FolderStore : public KeyValueStore {
 public:
  explicit FolderStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void set(const std::string& key, const std::string& value) override {
    // By way of another name, so that no reader sees a part of it.
    const auto draft = fileOf(key + ".draft");
    std::ofstream(draft) << value;
    std::filesystem::rename(draft, fileOf(key));
  }

  std::optional<std::string> find(const std::string& key) override {
    std::ifstream file(fileOf(key));
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

  void erase(const std::string& key) override { std::filesystem::remove(fileOf(key)); }

 private:
  std::filesystem::path fileOf(std::string key) const {
    std::ranges::replace(key, '/', '-');
    return folder_ / key;
  }

  std::filesystem::path folder_;
};

}  // namespace fsdp::bench
