#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/cli.h"
#include "topology/config.h"

namespace cohort::tools {

// The flags that choose a layout: --config, --sharing, and one for each key of a config file, also
// under Megatron's names. A flag overrides the file, wherever it stands.
class LayoutFlags {
 public:
  // Adds a section of flags to `cli`. This object must outlive parsing.
  explicit LayoutFlags(CommandLine& cli);
  LayoutFlags(const LayoutFlags&) = delete;
  LayoutFlags& operator=(const LayoutFlags&) = delete;

  // Whether any flag but --sharing was given; if not, a tool may pick a layout of its own.
  bool given() const { return !path_.empty() || !settings_.empty(); }
  Sharing sharing() const;
  // The value of --config, or empty.
  const std::string& path() const { return path_; }

  // Reads the file, if any, so call it once. `world` stays unset unless it was given, and the
  // layout's rules are not yet applied. `notes` gets a line for whatever was ignored.
  absl::StatusOr<LayoutConfig> Load(std::vector<std::string>* notes = nullptr) const;

 private:
  std::string path_;
  std::string sharing_ = "lanes";
  std::vector<std::pair<std::string, std::string>> settings_;  // Name and value, in order.
};

}  // namespace cohort::tools
