#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "topology/config.h"
#include "topology/config/document.h"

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
  int high_priority_line = 0;
  bool use_sharp = false;
  std::string sharp_group;
  // Keys for group_options, which only the whole config can tell right from wrong.
  std::vector<Value> group_keys;
};

// A key of a config file, which is also a flag of the tools.
struct Setting {
  enum Form { kSwitch, kNumber, kNumbers, kWord, kWords, kPath, kAxes, kTable };

  std::string_view names;  // Separated by spaces: ours, and then Megatron's.
  Form form;
  absl::Status (*set)(Draft&, const Value&);
  std::string_view help = {};
};

absl::Span<const Setting> AllSettings();

// Sizes that people try to set. ConfigBuilder refuses them with the reason.
inline constexpr std::string_view kDerivedSizes[] = {"dp", "edp", "data_parallel_size"};

// The sizes that a config must give if a part of it is not read.
inline constexpr std::string_view kMainSizes[] = {"tp", "pp", "cp", "ep", "etp"};

// Whether a name, as FoldName gives it, is that of a field in a group's options.
bool IsGroupField(std::string_view name);

// Makes a config of files and single settings, of which the later override the earlier.
class ConfigBuilder {
 public:
  // `path` is "-" for standard input. Errors start with it. See FindLayout for `section`.
  absl::Status AddFile(const std::string& path, std::string_view section = "");
  absl::Status AddDocument(const Value& document, std::string_view section = "");
  // `name` is one of AllSettings. The error leaves it to the caller to name it.
  absl::Status Set(std::string_view name, std::string_view text);

  // Reads the NCCL options file, if one was named.
  absl::StatusOr<LayoutConfig> Finish();

  // Where the layout was found in another program's file, and each thing that was ignored.
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  absl::Status CheckComplete() const;
  absl::Status ApplyGroupKeys(LayoutConfig& config) const;

  Draft draft_;
  std::set<const Setting*> given_;
  std::string file_;       // As errors name it, with ": " after it.
  std::string elsewhere_;  // See Finding.
  std::vector<std::string> notes_;
};

// Lays a map of a group's fields, such as "{cta_policy: zero}", over `options`.
absl::Status ParseGroupOptions(std::string_view text, GroupOptions& options);

// See LoadNcclOptions. Adds a line to `notes` for each thing that it ignores.
absl::StatusOr<std::map<std::string, GroupOptions>> ReadNcclOptions(
    const std::string& path, std::vector<std::string>& notes);

}  // namespace cohort::internal
