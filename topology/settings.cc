#include "topology/settings.h"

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
  return nearest.empty() ? "docs/config.md lists the known ones" : "did you mean " + nearest + "?";
}

// One group's fields. With `notes`, takes only Megatron's, and notes the rest instead of failing.
absl::Status ReadGroup(const Value& group, GroupOptions& options, std::vector<std::string>* notes) {
  if (group.kind != Value::kMap && group.kind != Value::kNull) {
    return At(group, Expected("a map such as {max_ctas: 8}", group));
  }
  std::vector<std::string> known = {"min_ctas", "max_ctas", "cga_cluster_size", "net_name",
                                    "is_high_priority_stream"};
  if (notes == nullptr) {
    known.insert(known.end(), {"high_priority_stream", "sharp", "name", "nvls_priority"});
  }
  std::map<std::string, int> lines;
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
    if (const auto [earlier, added] = lines.emplace(name, field.line); !added) {
      return ErrorAt(field.line, "duplicate key ", Quoted(field.key), ", first set on line ",
                     earlier->second, "; keep one of them");
    }
    absl::Status status = name == "min_ctas"           ? Read(field, options.min_ctas)
                          : name == "max_ctas"         ? Read(field, options.max_ctas)
                          : name == "cga_cluster_size" ? Read(field, options.cga_cluster_size)
                          : name == "net_name"         ? ReadOrClear(field, options.net_name)
                          : name == "sharp"            ? Read(field, options.sharp)
                          : name == "name"             ? Read(field, options.name)
                          : name == "nvls_priority"    ? Read(field, options.nvls_priority)
                                                       : Read(field, options.high_priority_stream);
    if (!status.ok()) return At(field, status);
  }
  const absl::StatusOr<GroupOptions> checked = CheckedOptions(options);
  if (checked.ok()) options = *checked;
  return At(group, checked.status());
}

// Unlike those of other settings, its errors carry their own lines.
absl::Status SetGroupOptions(Draft& draft, const Value& value) {
  if (value.kind != Value::kMap && !IsUnset(value)) {
    return At(value, Expected("a map from group kinds to their options", value));
  }
  for (const Value& group : value.items) {
    const std::string key = absl::AsciiStrToLower(group.key);
    if (const absl::Status known = CheckGroupKey(key); !known.ok()) {
      return ErrorAt(group.line, known.message());
    }
    absl::Status status = ReadGroup(group, draft.config.group_options[key], nullptr);
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status SetHighPriority(Draft& draft, const Value& value) {
  absl::Status status = Read(value, draft.high_priority);
  for (std::string& key : draft.high_priority) {
    absl::AsciiStrToLower(&key);
    if (status.ok()) status = CheckGroupKey(key);
  }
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
     SetConfig<&C::cpu_twins>, "make a host-memory group beside each data-parallel one"},
    {"disable_gloo_process_groups", kSwitch, SetNoTwins},
    {"group_options", kTable, SetGroupOptions},
    {"nccl_communicator_config_path", kPath,
     [](Draft& draft, const Value& value) { return ReadOrClear(value, draft.nccl_path); },
     "Megatron's file of NCCL options by group"},
    {"high_priority_stream_groups", kWords, SetHighPriority, "groups with high-priority streams"},
    {"use_sharp", kSwitch, SetDraft<&Draft::use_sharp>, "enable SHARP for one kind of group"},
    {"sharp_enabled_group", kWord, SetSharpGroup, "which: dp (the default) or dp_replica"},
    {"pipeline_model_parallel_comm_backend", kWord, SetPipelineBackend},
};

// The settings by each of their names.
using SettingIndex = std::map<std::string, const Setting*>;

SettingIndex IndexSettings() {
  SettingIndex index;
  for (const Setting& setting : kSettings) {
    for (const std::string_view name : absl::StrSplit(setting.names, ' ')) {
      index.emplace(name, &setting);
    }
  }
  return index;
}

std::vector<std::string> NamesOf(const SettingIndex& index) {
  std::vector<std::string> names;
  for (const auto& [name, setting] : index) names.push_back(name);
  return names;
}

// Names up to this long may also be ordinary words.
constexpr size_t kShortName = 12;

// Megatron has hundreds of flags, many with names like ours, so only a slip of the finger counts.
bool IsMisspelling(const std::string& name, const SettingIndex& index) {
  return std::any_of(index.begin(), index.end(), [&](const auto& entry) {
    const size_t slack = entry.first.size() > kShortName ? 2 : 1;
    return name.size() <= entry.first.size() + slack && entry.first.size() <= name.size() + slack &&
           EditDistance(name, entry.first) <= slack;
  });
}

// Refuses a skipped word that may hide flags of ours: in a variable, in quotes, or behind a single
// hyphen or a typographic dash.
absl::Status CheckSkipped(const Value& value, const SettingIndex& index) {
  const std::string folded = FoldName(value.text);
  for (const std::string_view sign : {"args", "opts", "options", "flags", "@"}) {
    if (folded.starts_with('$') && !absl::StrContains(folded, '/') &&
        absl::StrContains(folded, sign)) {
      return ErrorAt(
          value.line, Quoted(value.text),
          " may hold flags, and variables are not expanded; write them out, or remove it");
    }
  }
  for (const auto& [name, setting] : index) {
    if (name.size() > kShortName && absl::StrContains(folded, "__" + name)) {
      return ErrorAt(value.line, Quoted(value.text), " holds ", name,
                     " inside one word; remove the quotes around the flags");
    }
  }
  std::string_view word = value.text;
  while (!word.empty() && (word[0] == '-' || !absl::ascii_isascii(word[0]))) word.remove_prefix(1);
  if (word.size() < value.text.size() && index.contains(FoldName(word.substr(0, word.find('='))))) {
    return ErrorAt(value.line, Quoted(value.text), " is not a flag; start it with two hyphens");
  }
  absl::Status status;
  for (const Value& item : value.items) status.Update(CheckSkipped(item, index));
  return status;
}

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

absl::Status ConfigBuilder::AddFile(const std::string& path) {
  const absl::StatusOr<Value> document = LoadDocument(path);
  if (document.ok() && document->kind == Value::kNull && (path == "-" || path == "/dev/stdin")) {
    return ErrorAt(0, "standard input is empty; pipe a config in, or name a file under mpirun, ",
                   "which passes its input to rank 0 alone");
  }
  const std::string earlier = draft_.nccl_path;
  const absl::Status status = document.ok() ? AddDocument(*document) : document.status();
  if (draft_.nccl_path != earlier && !draft_.nccl_path.empty() && draft_.nccl_path[0] != '/') {
    const std::string beside = path.substr(0, path.rfind('/') + 1) + draft_.nccl_path;
    if (access(beside.c_str(), F_OK) == 0) draft_.nccl_path = beside;
  }
  return Prefixed(status, Shown(path));
}

absl::Status ConfigBuilder::AddDocument(const Value& document) {
  if (document.kind == Value::kNull) {
    return ErrorAt(0, "the config is empty; give settings such as \"tp: 2\", or {} for none");
  }
  if (document.kind != Value::kMap && document.kind != Value::kFlags) {
    return ErrorAt(
        document.line,
        Expected("a JSON object, YAML lines such as \"tp: 2\", or flags such as --tp 2", document)
            .message());
  }
  const SettingIndex index = IndexSettings();
  std::map<const Setting*, const Value*> seen;
  std::vector<std::string> skipped;
  for (const Value& entry : document.items) {
    const std::string name = FoldName(entry.key);
    const auto found = index.find(name);
    if (found == index.end()) {
      if (document.kind == Value::kFlags && !IsMisspelling(name, index)) {
        if (absl::Status status = CheckSkipped(entry, index); !status.ok()) return status;
        if (!name.empty()) skipped.push_back("--" + entry.key);
        continue;
      }
      return ErrorAt(entry.line, "unknown key ", Quoted(entry.key), "; ",
                     Advice(name, NamesOf(index)));
    }
    const Setting& setting = *found->second;
    if (const auto [earlier, added] = seen.emplace(&setting, &entry); !added) {
      const Value& first = *earlier->second;
      return ErrorAt(entry.line, "duplicate key ", Quoted(entry.key), ", first set",
                     first.key == entry.key ? "" : " as " + first.key,
                     first.line > 0 ? absl::StrCat(" on line ", first.line) : " before",
                     "; keep one of them");
    }
    const absl::Status status = setting.set(draft_, entry);
    if (!status.ok()) return setting.form == kTable ? status : At(entry, status);
  }
  if (!skipped.empty()) {
    constexpr size_t kShown = 8;
    // Those that the user may have taken for part of the layout come first.
    std::ranges::stable_partition(
        skipped, [](const std::string& flag) { return absl::StrContains(flag, "parallel"); });
    notes_.push_back(absl::StrCat(
        "ignored flags that Cohort does not use: ",
        absl::StrJoin(absl::MakeSpan(skipped).subspan(0, kShown), " "),
        skipped.size() > kShown ? absl::StrCat(" and ", skipped.size() - kShown, " more") : ""));
  }
  return absl::OkStatus();
}

absl::Status ConfigBuilder::Set(std::string_view name, std::string_view text) {
  const SettingIndex index = IndexSettings();
  const auto found = index.find(FoldName(name));
  if (found == index.end()) return ErrorAt(0, "unknown key; ", Advice(name, NamesOf(index)));
  return found->second->set(draft_, {Value::kText, std::string(text)});
}

absl::StatusOr<LayoutConfig> ConfigBuilder::Finish() {
  LayoutConfig config = draft_.config;
  config.order = draft_.order.value_or(draft_.pp_before_dp ? "tp-cp-ep-pp-dp" : config.order);
  absl::Status status =
      ApplyShards("tensor_parallel_num_weight_shards", draft_.weight_shards, config.tp, config.gtp);
  status.Update(ApplyShards("expert_tensor_parallel_num_weight_shards", draft_.expert_weight_shards,
                            config.etp.value_or(config.tp), config.egtp));
  if (!status.ok()) return status;

  if (!draft_.nccl_path.empty()) {
    const auto from_file = ReadNcclOptions(draft_.nccl_path, notes_);
    if (!from_file.ok()) return Prefixed(from_file.status(), "nccl_communicator_config_path");
    for (const auto& [key, options] : *from_file) {
      config.group_options[key] = Overlay(options, config.group_options[key]);
    }
  }
  for (const std::string& key : draft_.high_priority) {
    config.group_options[key].high_priority_stream = true;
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
  std::map<std::string, GroupOptions> options;
  std::vector<std::string> ignored;
  for (const Value& group : document->items) {
    const std::string key = absl::AsciiStrToLower(group.key);
    if (!IsOptionKey(key)) {
      ignored.push_back(absl::StrCat("line ", group.line, ": ", Quoted(group.key),
                                     " is not an option key; docs/layouts.md lists them"));
    } else if (const absl::Status status = ReadGroup(group, options[key], &ignored); !status.ok()) {
      return Prefixed(status, Shown(path));
    }
  }
  for (const std::string& note : ignored) {
    notes.push_back(absl::StrCat("ignored, as Megatron does: ", Shown(path), ": ", note));
  }
  return options;
}

}  // namespace cohort::internal
