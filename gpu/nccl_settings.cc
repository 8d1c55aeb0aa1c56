#include "gpu/nccl_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

namespace cohort::gpu {
namespace {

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
    std::ifstream file(path);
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

std::optional<std::string> NcclEnvironment::FileOf(const char* name) const {
  const auto entry = in_files_.find(name);
  if (entry == in_files_.end() || std::getenv(name) != nullptr) return std::nullopt;
  return entry->second.file;
}

}  // namespace cohort::gpu
