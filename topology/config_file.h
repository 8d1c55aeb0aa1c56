#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "topology/config.h"

// Readers for the formats of docs/config.md. They check each setting alone; the rules that tie
// settings together apply when the layout is used. An error names the file and the line.
namespace cohort {

// JSON, YAML or a command line, told apart by their look. Megatron's keys are found at any depth.
absl::StatusOr<LayoutConfig> ParseConfig(std::string_view text);
// Where several sections hold a layout, the one at a dotted path such as "actor.megatron".
absl::StatusOr<LayoutConfig> ParseConfig(std::string_view text, std::string_view section);

// The same from a file, or from standard input for "-".
absl::StatusOr<LayoutConfig> LoadConfig(const std::string& path);
absl::StatusOr<LayoutConfig> LoadConfig(const std::string& path, std::string_view section);

// A Megatron command line. Flags that do not bear on groups are skipped, unless they look like a
// misspelling of one that does.
absl::StatusOr<LayoutConfig> ParseMegatronFlags(absl::Span<const std::string> arguments);

// Megatron's nccl_communicator_config_path file, for LayoutConfig::group_options. As in Megatron,
// unknown keys and fields are ignored.
absl::StatusOr<std::map<std::string, GroupOptions>> LoadNcclOptions(const std::string& path);

}  // namespace cohort
