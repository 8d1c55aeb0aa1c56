#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "topology/config.h"
#include "topology/document.h"

namespace cohort::internal {

// What settings say, before those that depend on one another are combined.
struct Draft {
  LayoutConfig config;
  std::optional<std::string> order;
  bool pp_before_dp = false;
  std::optional<int> weight_shards;
  std::optional<int> expert_weight_shards;
  std::string nccl_path;
  std::vector<std::string> high_priority;
  bool use_sharp = false;
  std::string sharp_group;
};

// A key of a config file, which is also a flag of the tools.
struct Setting {
  enum Form { kSwitch, kNumber, kNumbers, kWord, kWords, kPath, kTable };

  std::string_view names;  // Separated by spaces: ours, and then Megatron's.
  Form form;
  absl::Status (*set)(Draft&, const Value&);
  std::string_view help = {};
};

absl::Span<const Setting> AllSettings();

// Sizes that people try to set. ConfigBuilder refuses them with the reason.
inline constexpr std::string_view kDerivedSizes[] = {"dp", "edp", "data_parallel_size"};

// Makes a config of files and single settings, of which the later override the earlier.
class ConfigBuilder {
 public:
  // `path` is "-" for standard input. Errors start with it.
  absl::Status AddFile(const std::string& path);
  absl::Status AddDocument(const Value& document);
  // `name` is one of AllSettings. The error leaves it to the caller to name it.
  absl::Status Set(std::string_view name, std::string_view text);

  // Reads the NCCL options file, if one was named.
  absl::StatusOr<LayoutConfig> Finish();

  // A line for each thing that was ignored.
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  Draft draft_;
  std::vector<std::string> notes_;
};

// See LoadNcclOptions. Adds a line to `notes` for each thing that it ignores.
absl::StatusOr<std::map<std::string, GroupOptions>> ReadNcclOptions(
    const std::string& path, std::vector<std::string>& notes);

}  // namespace cohort::internal
