#include "topology/config_file.h"

#include <vector>

#include "topology/document.h"
#include "topology/settings.h"

namespace cohort {
namespace {

absl::StatusOr<LayoutConfig> Build(const absl::StatusOr<internal::Value>& document) {
  if (!document.ok()) return document.status();
  internal::ConfigBuilder builder;
  if (absl::Status status = builder.AddDocument(*document); !status.ok()) return status;
  return builder.Finish();
}

}  // namespace

absl::StatusOr<LayoutConfig> ParseConfig(std::string_view text) {
  return Build(internal::ParseDocument(text));
}

absl::StatusOr<LayoutConfig> LoadConfig(const std::string& path) {
  internal::ConfigBuilder builder;
  if (absl::Status status = builder.AddFile(path); !status.ok()) return status;
  return builder.Finish();
}

absl::StatusOr<LayoutConfig> ParseMegatronFlags(absl::Span<const std::string> arguments) {
  return Build(internal::ParseFlagWords(arguments));
}

absl::StatusOr<std::map<std::string, GroupOptions>> LoadNcclOptions(const std::string& path) {
  std::vector<std::string> notes;
  return internal::ReadNcclOptions(path, notes);
}

}  // namespace cohort
