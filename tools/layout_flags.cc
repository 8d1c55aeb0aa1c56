#include "tools/layout_flags.h"

#include "absl/strings/str_split.h"
#include "topology/options.h"
#include "topology/settings.h"

namespace cohort::tools {
namespace {

using internal::Setting;

std::pair<const char*, CommandLine::Arity> ShapeOf(Setting::Form form) {
  using enum CommandLine::Arity;
  if (form == Setting::kSwitch) return {"", kSwitch};
  if (form == Setting::kNumbers) return {"N,N", kList};
  if (form == Setting::kWords) return {"A,B", kList};
  return {form == Setting::kNumber ? "N" : form == Setting::kPath ? "FILE" : "TEXT", kOne};
}

}  // namespace

LayoutFlags::LayoutFlags(CommandLine& cli) {
  cli.Section("Layout (Megatron's names work too, such as --tensor-model-parallel-size 2)");
  cli.Add("config", &path_, "JSON, YAML or Megatron's flags; - is standard input");
  cli.AddChoice("sharing", &sharing_, "which groups of equal members share a communicator",
                {"lanes", "all", "none"});
  for (const Setting& setting : internal::AllSettings()) {
    if (setting.form == Setting::kTable) continue;
    const auto [placeholder, arity] = ShapeOf(setting.form);
    std::string help(setting.help);
    for (const std::string_view name : absl::StrSplit(setting.names, ' ')) {
      const auto set = [this, name](std::string_view text) {
        settings_.emplace_back(name, text);
        return internal::ConfigBuilder().Set(name, text);
      };
      cli.Add({std::string(name), placeholder, std::exchange(help, ""), set, arity});
    }
  }
  for (const std::string_view name : internal::kDerivedSizes) {
    cli.Add({std::string(name), "N", "",
             [name](std::string_view text) { return internal::ConfigBuilder().Set(name, text); }});
  }
}

Sharing LayoutFlags::sharing() const { return *internal::ParseSharing(sharing_); }

absl::StatusOr<LayoutConfig> LayoutFlags::Load(std::vector<std::string>* notes) const {
  internal::ConfigBuilder builder;
  absl::Status status = path_.empty() ? absl::OkStatus() : builder.AddFile(path_);
  for (const auto& [name, text] : settings_) status.Update(builder.Set(name, text));
  if (!status.ok()) return status;
  absl::StatusOr<LayoutConfig> config = builder.Finish();
  if (notes != nullptr) notes->insert(notes->end(), builder.notes().begin(), builder.notes().end());
  return config;
}

}  // namespace cohort::tools
