#include "topology/config_file.h"

#include <vector>

#include "topology/config/document.h"
#include "topology/config/settings.h"

namespace cohort {
namespace {

absl::StatusOr<LayoutConfig> Build(const absl::StatusOr<internal::Value>& document,
                                   std::string_view section = "") {
  if (!document.ok()) return document.status();
  internal::ConfigBuilder builder;
  if (absl::Status status = builder.AddDocument(*document, section); !status.ok()) return status;
  return builder.Finish();
}

}  // namespace

absl::StatusOr<LayoutConfig> ParseConfig(std::string_view text) { return ParseConfig(text, ""); }

absl::StatusOr<LayoutConfig> ParseConfig(std::string_view text, std::string_view section) {
  return Build(internal::ParseDocument(text), section);
}

absl::StatusOr<LayoutConfig> LoadConfig(const std::string& path) { return LoadConfig(path, ""); }

absl::StatusOr<LayoutConfig> LoadConfig(const std::string& path, std::string_view section) {
  internal::ConfigBuilder builder;
  if (absl::Status status = builder.AddFile(path, section); !status.ok()) return status;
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
