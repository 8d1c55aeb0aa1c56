#include "tools/common/layout_flags.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "topology/config/settings.h"
#include "topology/options.h"

namespace cohort::tools {
namespace {

using internal::Setting;

std::pair<const char*, CommandLine::Arity> ShapeOf(Setting::Form form) {
  using enum CommandLine::Arity;
  if (form == Setting::kSwitch) return {"", kSwitch};
  if (form == Setting::kNumbers) return {"N,N", kList};
  if (form == Setting::kAxes) return {"A:N,B:N", kList};
  if (form == Setting::kWords) return {"A,B", kList};
  return {form == Setting::kNumber ? "N" : form == Setting::kPath ? "FILE" : "TEXT", kOne};
}

}  // namespace

LayoutFlags::LayoutFlags(CommandLine& cli) {
  cli.Section("Layout (Megatron's names work too, such as --tensor-model-parallel-size 2)");
  cli.Add("config", &path_, "JSON, YAML or Megatron's flags; - is standard input");
  cli.Add("section", &section_, "which part of the config holds the layout, if several do", "NAME");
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
  if (path_.empty() && !section_.empty()) return Usage("--section needs a file; add --config");
  internal::ConfigBuilder builder;
  absl::Status status = path_.empty() ? absl::OkStatus() : builder.AddFile(path_, section_);
  for (const auto& [name, text] : settings_) status.Update(builder.Set(name, text));
  if (!status.ok()) return status;
  absl::StatusOr<LayoutConfig> config = builder.Finish();
  if (notes != nullptr) notes->insert(notes->end(), builder.notes().begin(), builder.notes().end());
  return config;
}

std::string MeshText(const std::vector<MeshAxis>& mesh) {
  return "mesh " + absl::StrJoin(mesh, ", ", [](std::string* out, const MeshAxis& axis) {
           absl::StrAppend(out, axis.name, " ", axis.size);
         });
}

absl::StatusOr<internal::Layout> LayoutFor(LayoutConfig config, int ranks) {
  if (config.world.value_or(ranks) != ranks) {
    return Usage("the layout is for a world of ", *config.world, " ranks, but this job has ", ranks,
                 "; start it with -n ", *config.world);
  }
  config.world = ranks;
  return internal::Layout::Create(std::move(config));
}

}  // namespace cohort::tools
