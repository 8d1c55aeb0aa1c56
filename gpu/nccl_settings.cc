#include "gpu/nccl_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace cohort::gpu {
namespace {

constexpr size_t kMostFileBytes = 1 << 20;

std::string UsersFile() {
  if (const char* named = std::getenv("NCCL_CONF_FILE"); named != nullptr && *named != '\0') {
    return named;
  }
  passwd entry = {};
  passwd* user = nullptr;
  char strings[16384];
  getpwuid_r(getuid(), &entry, strings, sizeof strings, &user);
  return user != nullptr ? std::string(user->pw_dir) + "/.nccl.conf" : "";
}

}  // namespace

NcclEnvironment NcclEnvironment::Read() {
  NcclEnvironment environment;
  for (const std::string& path : {UsersFile(), std::string("/etc/nccl.conf")}) {
    // A path that names the wrong file, such as /dev/zero, must not take all memory.
    std::string text(kMostFileBytes, '\0');
    text.resize(std::ifstream(path).read(text.data(), text.size()).gcount());
    std::istringstream file(text);
    for (std::string line; std::getline(file, line);) {
      const size_t equals = line.find('=');
      if (equals == std::string::npos || !line.starts_with("NCCL_")) continue;
      environment.in_files_.emplace(line.substr(0, equals), Line{line.substr(equals + 1), path});
    }
  }
  return environment;
}

std::optional<std::string> NcclEnvironment::Get(const char* name) const {
  if (const char* value = std::getenv(name)) return value;
  const auto entry = in_files_.find(name);
  return entry == in_files_.end() ? std::nullopt : std::optional(entry->second.value);
}

std::optional<int64_t> NcclEnvironment::Number(const char* name) const {
  const std::string text = Get(name).value_or("");
  char* end = nullptr;
  const int64_t number = std::strtoll(text.c_str(), &end, 0);
  return end == text.c_str() ? std::nullopt : std::optional(number);
}

std::optional<std::string> NcclEnvironment::FileOf(const char* name) const {
  const auto entry = in_files_.find(name);
  if (entry == in_files_.end() || std::getenv(name) != nullptr) return std::nullopt;
  return entry->second.file;
}

ScopedNvlsOff::ScopedNvlsOff() {
  if (const char* value = std::getenv("NCCL_NVLS_ENABLE")) before_ = value;
  setenv("NCCL_NVLS_ENABLE", "0", 1);
}

ScopedNvlsOff::~ScopedNvlsOff() {
  before_ ? setenv("NCCL_NVLS_ENABLE", before_->c_str(), 1) : unsetenv("NCCL_NVLS_ENABLE");
}

}  // namespace cohort::gpu
