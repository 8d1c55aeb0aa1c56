#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/common/cli.h"
#include "topology/layout.h"

namespace cohort::tools {

// The flags that choose a layout: --config, --section, --sharing, and one for each key of a config
// file, also under Megatron's names. A flag overrides the file, wherever it stands.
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
  // layout's rules are not yet applied. `notes` says where it was found, and what was ignored.
  absl::StatusOr<LayoutConfig> Load(std::vector<std::string>* notes = nullptr) const;

 private:
  std::string path_;
  std::string section_;
  std::string sharing_ = "lanes";
  std::vector<std::pair<std::string, std::string>> settings_;  // Name and value, in order.
};

// Such as "mesh row 2, col 4".
std::string MeshText(const std::vector<MeshAxis>& mesh);

// The layout on all of a job's ranks. Refuses a config for another number of them.
absl::StatusOr<internal::Layout> LayoutFor(LayoutConfig config, int ranks);

}  // namespace cohort::tools
