#include "topology/config/settings.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "topology/config/keys.h"
#include "topology/config/sections.h"
#include "topology/kinds.h"
#include "topology/names.h"
#include "topology/options.h"

namespace cohort::internal {
namespace {

// Puts words in front of an error's message.
template <typename... Parts>
absl::Status Prefixed(const absl::Status& status, const Parts&... parts) {
  if (status.ok()) return status;
  return absl::Status(status.code(), absl::StrCat(parts..., ": ", status.message()));
}

// The error of one entry in a map.
absl::Status At(const Value& entry, const absl::Status& status) {
  return status.ok() ? status : ErrorAt(entry.line, entry.key, ": ", status.message());
}

std::string Word(const Value& value) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(value.text));
}

bool IsUnset(const Value& value) {
  const std::string word = Word(value);
  return value.kind == Value::kNull ||
         (value.kind == Value::kText && (word.empty() || word == "null" || word == "none"));
}

absl::Status Expected(std::string_view what, const Value& value) {
  const std::string found = value.kind == Value::kText   ? Quoted(value.text)
                            : value.kind == Value::kList ? "a list"
                            : value.kind == Value::kMap  ? "a map"
                                                         : "no value";
  return ErrorAt(0, "found ", found, "; give ", what,
                 value.text.starts_with('$') ? " (variables are not expanded)" : "");
}

absl::Status Read(const Value& value, int& target) {
  // Reads 2.0 and 1_024 too. A double holds every int exactly.
  const std::string text = absl::StrReplaceAll(Word(value), {{"_", ""}});
  double number = 0;
  if (!absl::SimpleAtod(text, &number) || number != std::trunc(number)) {
    return Expected("a whole number", value);
  }
  if (text.ends_with(".000")) return Expected("a whole number with no separator", value);
  if (number < INT_MIN || number > INT_MAX) {
    return Expected("a number within the limit of 2147483647", value);
  }
  target = static_cast<int>(number);
  return absl::OkStatus();
}

absl::Status Read(const Value& value, bool& target) {
  const std::string word = Word(value);
  target = value.kind == Value::kBareFlag || word == "on";
  if (target || word == "off" || IsUnset(value) || absl::SimpleAtob(word, &target)) {
    return absl::OkStatus();
  }
  return Expected("true or false", value);
}

absl::Status Read(const Value& value, std::string& target) {
  if (value.kind != Value::kText && value.kind != Value::kNull) return Expected("text", value);
  target = absl::StripAsciiWhitespace(value.text);
  return absl::OkStatus();
}

template <typename T>
absl::Status Read(const Value& value, std::optional<T>& target) {
  target.reset();
  return IsUnset(value) ? absl::OkStatus() : Read(value, target.emplace());
}

// A list, or text with commas or spaces between the items.
template <typename T>
absl::Status Read(const Value& value, std::vector<T>& target) {
  if (value.kind == Value::kMap || value.kind == Value::kBareFlag) return Expected("a list", value);
  target.clear();
  if (IsUnset(value)) return absl::OkStatus();
  absl::Status status;
  for (const Value& item : value.items) status.Update(Read(item, target.emplace_back()));
  for (const std::string_view word :
       absl::StrSplit(value.text, absl::ByAnyChar("[], \t"), absl::SkipEmpty())) {
    status.Update(Read({Value::kText, std::string(word)}, target.emplace_back()));
    if (!status.ok()) break;
  }
  return status;
}

// Text for which null and None mean the same as none at all.
absl::Status ReadOrClear(const Value& value, std::string& target) {
  return Read(IsUnset(value) ? Value() : value, target);
}

std::string Advice(std::string_view name, const std::vector<std::string>& known) {
  if (std::ranges::count(kDerivedSizes, name) > 0) {
    return "the data parallel size is what the other sizes leave of world, so leave it out";
  }
  const std::string nearest = NearestName(name, known);
  return nearest.empty() ? "docs/config.md and docs/layouts.md list the known ones"
                         : "did you mean " + nearest + "?";
}

// Refuses a map that has a key twice, in any letter case.
absl::Status CheckDistinct(const Value& map) {
  std::map<std::string, const Value*> seen;
  for (const Value& entry : map.items) {
    const auto [first, added] = seen.emplace(absl::AsciiStrToLower(entry.key), &entry);
    if (!added) return DuplicateKey(entry, first->second->key, first->second->line);
  }
  return absl::OkStatus();
}

// Those that Megatron reads from its NCCL options file, or all.
std::vector<std::string> GroupFields(bool all) {
  std::vector<std::string> fields = {"net_name", "is_high_priority_stream"};
  if (all) fields.insert(fields.end(), {"high_priority_stream", "sharp", "name", "nvls_priority"});
  for (const NumericOption& option : kNumericOptions) {
    if (all || IsOneOf(option.name, {"min_ctas", "max_ctas", "cga_cluster_size"})) {
      fields.emplace_back(option.name);
    }
  }
  return fields;
}

// NCCL's number, for a field that may also be given in words.
Value AsNumber(std::string_view name, Value field) {
  const std::string word = Word(field);
  if (name == "cta_policy" && IsOneOf(word, {"default", "efficiency", "zero"})) {
    field.text = word == "default" ? "0" : word == "efficiency" ? "1" : "2";
  } else if (bool on = false; IsOneOf(name, {"nvlink_centric_sched", "graph_stream_ordering"}) &&
                              !IsUnset(field) && Read(field, on).ok()) {
    field.text = on ? "1" : "0";
  }
  return field;
}

absl::Status ReadField(std::string_view name, const Value& field, GroupOptions& options) {
  for (const NumericOption& option : kNumericOptions) {
    if (option.name == name) return Read(AsNumber(name, field), options.*option.field);
  }
  return name == "net_name"        ? ReadOrClear(field, options.net_name)
         : name == "sharp"         ? Read(field, options.sharp)
         : name == "name"          ? Read(field, options.name)
         : name == "nvls_priority" ? Read(field, options.nvls_priority)
                                   : Read(field, options.high_priority_stream);
}

// One group's fields. With `notes`, takes only Megatron's, and notes the rest instead of failing.
absl::Status ReadGroup(const Value& group, GroupOptions& options, std::vector<std::string>* notes) {
  if (group.kind != Value::kMap && group.kind != Value::kNull) {
    return At(group, Expected("a map such as {max_ctas: 8}", group));
  }
  const std::vector<std::string> known = GroupFields(/*all=*/notes == nullptr);
  std::map<std::string, const Value*> seen;
  for (const Value& field : group.items) {
    std::string name = FoldName(field.key);
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      const absl::Status unknown = ErrorAt(field.line, "unknown field ", Quoted(field.key), " of ",
                                           group.key, "; ", Advice(name, known));
      if (notes == nullptr) return unknown;
      notes->emplace_back(unknown.message());
      continue;
    }
    if (name == "is_high_priority_stream") name = "high_priority_stream";
    if (const auto [first, added] = seen.emplace(name, &field); !added) {
      return DuplicateKey(field, first->second->key, first->second->line);
    }
    if (const absl::Status status = ReadField(name, field, options); !status.ok()) {
      return At(field, status);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadCheckedGroup(const Value& group, GroupOptions& options,
                              std::vector<std::string>* notes) {
  if (absl::Status status = ReadGroup(group, options, notes); !status.ok()) return status;
  const absl::StatusOr<GroupOptions> checked = CheckedOptions(options);
  if (checked.ok()) options = *checked;
  return At(group, checked.status());
}

// Unlike those of other settings, the errors of these two carry their own lines.
absl::Status SetGroupOptions(Draft& draft, const Value& value) {
  if (value.kind != Value::kMap && !IsUnset(value)) {
    return At(value, Expected("a map from group kinds to their options", value));
  }
  absl::Status status = CheckDistinct(value);
  for (const Value& group : value.items) {
    draft.group_keys.push_back({.key = group.key, .line = group.line});
    status.Update(ReadCheckedGroup(group, draft.config.group_options[group.key], nullptr));
  }
  return status;
}

absl::Status SetLanes(Draft& draft, const Value& value) {
  if (value.kind != Value::kMap && !IsUnset(value)) {
    return At(value, Expected("a map from group kinds to their lanes", value));
  }
  absl::Status status = CheckDistinct(value);
  for (const Value& kind : value.items) {
    status.Update(At(kind, Read(kind, draft.config.lanes[kind.key])));
  }
  return status;
}

// A map of sizes, text such as "row:2,col:-1", or a list of either.
absl::Status ReadAxes(const Value& value, std::vector<MeshAxis>& axes) {
  const auto add = [&](std::string_view name, const Value& size) {
    MeshAxis& axis = axes.emplace_back();
    axis.name = absl::StripAsciiWhitespace(name);
    return Prefixed(Read(size, axis.size), "the size of ", Quoted(axis.name));
  };
  absl::Status status;
  for (const Value& item : value.items) {
    // Without a space after its colon, YAML takes all of "row:2" for a key.
    status.Update(value.kind == Value::kList  ? ReadAxes(item, axes)
                  : item.kind == Value::kNull ? ReadAxes({Value::kText, item.key}, axes)
                                              : add(item.key, item));
  }
  const std::string text = absl::StrReplaceAll(value.text, {{": ", ":"}, {"=", ":"}});
  for (const std::string_view word :
       absl::StrSplit(text, absl::ByAnyChar("{}, \t"), absl::SkipEmpty())) {
    const size_t colon = word.find(':');
    status.Update(colon == word.npos ? Expected("each axis a name and a size, as in row:2,col:-1",
                                                {Value::kText, std::string(word)})
                                     : add(word.substr(0, colon),
                                           {Value::kText, std::string(word.substr(colon + 1))}));
    if (!status.ok()) break;
  }
  return status;
}

absl::Status SetMesh(Draft& draft, const Value& value) {
  draft.config.mesh.clear();
  if (value.kind == Value::kNull || IsOneOf(Word(value), {"none", "null"})) return absl::OkStatus();
  absl::Status status = ReadAxes(value, draft.config.mesh);
  if (!status.ok() || !draft.config.mesh.empty()) return status;
  return ErrorAt(0, "found no axis; give names and sizes, as in row:2,col:-1");
}

absl::Status SetGroups(Draft& draft, const Value& value) {
  Value tight = value;
  tight.text = absl::StrReplaceAll(value.text, {{" + ", "+"}});
  absl::Status status = Read(tight, draft.config.groups);
  for (std::string& kind : draft.config.groups) std::erase(kind, ' ');
  return status;
}

absl::Status SetHighPriority(Draft& draft, const Value& value) {
  absl::Status status = Read(value, draft.high_priority);
  draft.high_priority_line = value.line;
  return status;
}

absl::Status SetSharpGroup(Draft& draft, const Value& value) {
  draft.sharp_group = IsUnset(value) ? "" : FoldName(Word(value));
  if (IsUnset(value) || draft.sharp_group == "dp" || draft.sharp_group == "dp_replica") {
    return absl::OkStatus();
  }
  return Expected("dp or dp_replica", value);
}

absl::Status SetVirtualStages(Draft& draft, const Value& value) {
  absl::Status status = Read(value, draft.config.vpp);
  if (draft.config.vpp == 1) draft.config.vpp.reset();  // As Megatron does for this flag.
  return status;
}

absl::Status SetNoTwins(Draft& draft, const Value& value) {
  bool disabled = false;
  absl::Status status = Read(value, disabled);
  draft.config.cpu_twins = !disabled;
  return status;
}

absl::Status SetPipelineBackend(Draft&, const Value& value) {
  if (IsUnset(value) || Word(value) == "nccl") return absl::OkStatus();
  return Expected("nccl, the only pipeline backend that Cohort has", value);
}

template <auto kField>
absl::Status SetConfig(Draft& draft, const Value& value) {
  return Read(value, draft.config.*kField);
}

template <auto kField>
absl::Status SetDraft(Draft& draft, const Value& value) {
  return Read(value, draft.*kField);
}

using enum Setting::Form;
using C = LayoutConfig;

constexpr Setting kSettings[] = {
    {"world world_size", kNumber, SetConfig<&C::world>, "ranks in the job"},
    {"tp tensor_model_parallel_size", kNumber, SetConfig<&C::tp>, "tensor parallel size"},
    {"pp pipeline_model_parallel_size", kNumber, SetConfig<&C::pp>, "pipeline parallel size"},
    {"cp context_parallel_size", kNumber, SetConfig<&C::cp>, "context parallel size"},
    {"ep expert_model_parallel_size", kNumber, SetConfig<&C::ep>, "expert parallel size"},
    {"etp expert_tensor_parallel_size", kNumber, SetConfig<&C::etp>,
     "tensor parallel size of the experts (default tp)"},
    {"order", kWord, SetDraft<&Draft::order>, "axes, fastest first (default tp-cp-ep-dp-pp)"},
    {"use_tp_pp_dp_mapping", kSwitch, SetDraft<&Draft::pp_before_dp>},
    {"vpp virtual_pipeline_model_parallel_size", kNumber, SetConfig<&C::vpp>,
     "virtual pipeline size"},
    {"num_virtual_stages_per_pipeline_rank", kNumber, SetVirtualStages},
    {"optimizer_instances num_distributed_optimizer_instances", kNumber,
     SetConfig<&C::optimizer_instances>, "distributed optimizer instances"},
    {"hierarchical_cp hierarchical_context_parallel_sizes", kNumbers,
     SetConfig<&C::hierarchical_cp>, "levels that multiply to cp, innermost first"},
    {"hybrid_cp hybrid_context_parallel", kSwitch, SetConfig<&C::hybrid_cp>,
     "also cut dp-cp into power-of-two pieces"},
    {"gtp gtp_remat_size gtp_weight_remat_size", kNumber, SetConfig<&C::gtp>,
     "size of the weight-sharding axis"},
    {"egtp expert_gtp_remat_size expert_gtp_weight_remat_size", kNumber, SetConfig<&C::egtp>,
     "the same for the experts"},
    {"tensor_parallel_num_weight_shards", kNumber, SetDraft<&Draft::weight_shards>},
    {"expert_tensor_parallel_num_weight_shards", kNumber, SetDraft<&Draft::expert_weight_shards>},
    {"local_world local_world_size", kNumber, SetConfig<&C::local_world>,
     "lay out only this many ranks"},
    {"rank_offset", kNumber, SetConfig<&C::rank_offset>, "the first of them"},
    {"cpu_twins create_gloo_process_groups use_gloo_process_groups", kSwitch,
     SetConfig<&C::cpu_twins>,
     "make a host-memory group beside each data-parallel one, or each of a mesh"},
    {"disable_gloo_process_groups", kSwitch, SetNoTwins},
    {"mesh", kAxes, SetMesh,
     "named axes in place of the sizes above, slowest first; one may be -1"},
    {"groups", kWords, SetGroups, "a mesh's further kinds, each along several axes, as in a+b"},
    {"lanes", kTable, SetLanes},
    {"group_options", kTable, SetGroupOptions},
    {"nccl_communicator_config_path", kPath,
     [](Draft& draft, const Value& value) { return ReadOrClear(value, draft.nccl_path); },
     "Megatron's file of NCCL options by group"},
    {"high_priority_stream_groups", kWords, SetHighPriority, "groups with high-priority streams"},
    {"use_sharp", kSwitch, SetDraft<&Draft::use_sharp>, "enable SHARP for one kind of group"},
    {"sharp_enabled_group", kWord, SetSharpGroup, "which: dp (the default) or dp_replica"},
    {"pipeline_model_parallel_comm_backend", kWord, SetPipelineBackend},
};

// Megatron's flags give the number of weight shards, which is tp * gtp.
absl::Status ApplyShards(std::string_view name, std::optional<int> shards, int tp, int& gtp) {
  if (!shards || tp < 1) return absl::OkStatus();
  if (*shards < 1 || *shards % tp != 0) {
    return ErrorAt(0, name, " is ", *shards, "; make it a multiple of the tensor parallel size ",
                   tp);
  }
  gtp = *shards / tp;
  return absl::OkStatus();
}

absl::StatusOr<Value> LoadDocument(const std::string& path) {
  const absl::StatusOr<std::string> bytes = ReadFile(path);
  if (!bytes.ok()) return bytes.status();
  return ParseDocument(*bytes);
}

std::string_view Shown(const std::string& path) {
  return path == "-" ? std::string_view("standard input") : path;
}

}  // namespace

absl::Span<const Setting> AllSettings() { return kSettings; }

bool IsGroupField(std::string_view name) {
  return std::ranges::count(GroupFields(/*all=*/true), name) > 0;
}

absl::Status ConfigBuilder::AddFile(const std::string& path, std::string_view section) {
  file_ = absl::StrCat(Shown(path), ": ");
  const absl::StatusOr<Value> document = LoadDocument(path);
  if (document.ok() && document->kind == Value::kNull && (path == "-" || path == "/dev/stdin")) {
    return ErrorAt(0, "standard input is empty; pipe a config in, or name a file under mpirun, ",
                   "which passes its input to rank 0 alone");
  }
  const std::string earlier = draft_.nccl_path;
  const absl::Status status = document.ok() ? AddDocument(*document, section) : document.status();
  if (draft_.nccl_path != earlier && !draft_.nccl_path.empty() && draft_.nccl_path[0] != '/') {
    const std::string beside = path.substr(0, path.rfind('/') + 1) + draft_.nccl_path;
    if (access(beside.c_str(), F_OK) == 0) draft_.nccl_path = beside;
  }
  return Prefixed(status, Shown(path));
}

absl::Status ConfigBuilder::AddDocument(const Value& document, std::string_view section) {
  if (document.kind == Value::kNull) {
    return ErrorAt(0, "the config is empty; give settings such as \"tp: 2\", or {} for none");
  }
  if (document.kind != Value::kMap && document.kind != Value::kFlags) {
    return ErrorAt(
        document.line,
        Expected("a JSON object, YAML lines such as \"tp: 2\", or flags such as --tp 2", document)
            .message());
  }
  const absl::StatusOr<Finding> finding = FindLayout(document, section);
  if (!finding.ok()) return finding.status();
  const Keys keys;
  std::map<const Setting*, const Value*> seen;
  for (const Value& entry : finding->entries) {
    const std::string name = FoldName(entry.key);
    const Setting* setting = keys.Find(name);
    if (setting == nullptr) {
      return ErrorAt(entry.line, "unknown key ", Quoted(entry.key), "; ",
                     Advice(name, keys.names()));
    }
    if (const auto [first, added] = seen.emplace(setting, &entry); !added) {
      return DuplicateKey(entry, first->second->key, first->second->line);
    }
    const absl::Status status = setting->set(draft_, entry);
    if (!status.ok()) return setting->form == kTable ? status : At(entry, status);
    given_.insert(setting);
  }
  notes_.insert(notes_.end(), finding->notes.begin(), finding->notes.end());
  elsewhere_ = finding->elsewhere;
  return absl::OkStatus();
}

absl::Status ConfigBuilder::Set(std::string_view name, std::string_view text) {
  const Keys keys;
  const Setting* setting = keys.Find(FoldName(name));
  if (setting == nullptr) return ErrorAt(0, "unknown key; ", Advice(name, keys.names()));
  given_.insert(setting);
  return setting->set(draft_, {Value::kText, std::string(text)});
}

absl::Status ConfigBuilder::CheckComplete() const {
  if (elsewhere_.empty() || !draft_.config.mesh.empty()) return absl::OkStatus();
  const Keys keys;
  std::vector<std::string_view> missing;
  for (const std::string_view size : kMainSizes) {
    if (!given_.contains(keys.Find(size))) missing.push_back(size);
  }
  if (missing.empty()) return absl::OkStatus();
  return ErrorAt(0, file_, elsewhere_, " is not read, and may set ", absl::StrJoin(missing, ", "),
                 "; give the config with all merged and expanded, or set ",
                 missing.size() > 1 ? "those" : "that", " too, as in --", missing[0], "=1");
}

// Megatron's kinds may be in any letter case. A mesh's are the user's names, for Layout to check.
absl::Status ConfigBuilder::ApplyGroupKeys(LayoutConfig& config) const {
  config.group_options.clear();
  const auto add = [&](const std::string& key, int line, const GroupOptions& options) {
    const std::string kind = config.mesh.empty() ? absl::AsciiStrToLower(key) : key;
    config.group_options[kind] = Overlay(config.group_options[kind], options);
    absl::Status known = config.mesh.empty() ? CheckGroupKey(kind) : absl::OkStatus();
    if (known.ok()) return known;
    return ErrorAt(0, line > 0 ? file_ : "", ErrorAt(line, known.message()).message());
  };
  absl::Status status;
  for (const Value& group : draft_.group_keys) {
    status.Update(add(group.key, group.line, draft_.config.group_options.at(group.key)));
  }
  for (const std::string& key : draft_.high_priority) {
    status.Update(add(key, draft_.high_priority_line, {.high_priority_stream = true}));
  }
  return status;
}

absl::StatusOr<LayoutConfig> ConfigBuilder::Finish() {
  LayoutConfig config = draft_.config;
  config.order = draft_.order.value_or(draft_.pp_before_dp ? "tp-cp-ep-pp-dp" : config.order);
  absl::Status status = CheckComplete();
  status.Update(ApplyGroupKeys(config));
  status.Update(ApplyShards("tensor_parallel_num_weight_shards", draft_.weight_shards, config.tp,
                            config.gtp));
  status.Update(ApplyShards("expert_tensor_parallel_num_weight_shards", draft_.expert_weight_shards,
                            config.etp.value_or(config.tp), config.egtp));
  if (!status.ok()) return status;

  if (!config.mesh.empty() && (draft_.use_sharp || !draft_.nccl_path.empty())) {
    return ErrorAt(0, draft_.use_sharp ? "use_sharp" : "nccl_communicator_config_path",
                   " is for Megatron's kinds, and a mesh has its own; use group_options");
  }
  if (!draft_.nccl_path.empty()) {
    const auto from_file = ReadNcclOptions(draft_.nccl_path, notes_);
    if (!from_file.ok()) return Prefixed(from_file.status(), "nccl_communicator_config_path");
    for (const auto& [key, options] : *from_file) {
      config.group_options[key] = Overlay(options, config.group_options[key]);
    }
  }
  if (!draft_.use_sharp && !draft_.sharp_group.empty()) {
    return ErrorAt(0, "sharp_enabled_group is set without use_sharp; set both or neither");
  }
  const bool replicas = draft_.sharp_group == "dp_replica";
  if (replicas && config.optimizer_instances < 2) {
    return ErrorAt(0, "sharp_enabled_group is dp_replica but optimizer_instances is ",
                   config.optimizer_instances, "; use 2 or more, or choose dp");
  }
  if (draft_.use_sharp) config.group_options[replicas ? "expert-dp-inter" : "dp-cp"].sharp = true;
  return config;
}

absl::Status ParseGroupOptions(std::string_view text, GroupOptions& options) {
  absl::StatusOr<Value> document = ParseDocument(text);
  if (!document.ok()) return document.status();
  document->key = "the group's options";
  return ReadGroup(*document, options, nullptr);
}

absl::StatusOr<std::map<std::string, GroupOptions>> ReadNcclOptions(
    const std::string& path, std::vector<std::string>& notes) {
  const absl::StatusOr<Value> document = LoadDocument(path);
  if (!document.ok()) return Prefixed(document.status(), Shown(path));
  if (document->kind == Value::kNull) {
    return ErrorAt(0, Shown(path), ": the file is empty; give options by group, or {} for none");
  }
  if (document->kind != Value::kMap) {
    return Prefixed(Expected("a map from option keys such as tp to their fields", *document),
                    Shown(path));
  }
  if (const absl::Status status = CheckDistinct(*document); !status.ok()) {
    return Prefixed(status, Shown(path));
  }
  std::map<std::string, GroupOptions> options;
  std::vector<std::string> ignored;
  for (const Value& group : document->items) {
    const std::string key = absl::AsciiStrToLower(group.key);
    if (!IsOptionKey(key)) {
      ignored.push_back(absl::StrCat("line ", group.line, ": ", Quoted(group.key),
                                     " is not an option key; docs/layouts.md lists them"));
    } else if (const absl::Status status = ReadCheckedGroup(group, options[key], &ignored);
               !status.ok()) {
      return Prefixed(status, Shown(path));
    }
  }
  for (const std::string& note : ignored) {
    notes.push_back(absl::StrCat("ignored, as Megatron does: ", Shown(path), ": ", note));
  }
  return options;
}

}  // namespace cohort::internal
