#include "topology/config/sections.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "topology/config/command_line.h"
#include "topology/config/keys.h"
#include "topology/kinds.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

struct Entry {
  std::string key;   // The last part of a dotted one, without a flag's hyphens.
  std::string name;  // The same, folded.
  const Value* value;

  Value Copy() const {
    Value copy = *value;
    copy.key = key;
    return copy;
  }
};

// The entries under one path, whether by nesting or by dots in their keys.
struct Section {
  std::string path;  // Empty for the top level.
  std::vector<Entry> entries = {};
  const Value* map = nullptr;  // If it is written as one.
  int size_line = -1;          // Of the first size under one of Megatron's names, or in a text.
  int own_size_line = -1;      // Of the first under one of Cohort's.
  bool is_text = false;        // A text, such as a script, that has Megatron's flags in it.

  bool holds_layout() const { return size_line >= 0 || (path.empty() && own_size_line >= 0); }
  std::string Shown() const { return Quoted(path.empty() ? "." : path); }
};

// The first few of many, as in "a, b and 3 more".
std::string Some(const std::vector<std::string>& items, std::string_view separator) {
  constexpr size_t kShown = 8;
  return absl::StrCat(
      absl::StrJoin(absl::MakeSpan(items).subspan(0, kShown), separator),
      items.size() > kShown ? absl::StrCat(" and ", items.size() - kShown, " more") : "");
}

std::string Listed(const std::vector<const Section*>& sections) {
  std::vector<std::string> names;
  names.reserve(sections.size());
  for (const Section* section : sections) {
    const int line = section->size_line >= 0 ? section->size_line : section->own_size_line;
    names.push_back(
        absl::StrCat(section->Shown(), line > 0 ? absl::StrCat(" (line ", line, ")") : ""));
  }
  return Some(names, ", ");
}

// How many leading parts two paths share.
int Nearness(const Section& a, const Section& b) {
  const std::string one = a.path + ".";
  const std::string other = b.path + ".";
  return static_cast<int>(std::count(one.begin(), std::ranges::mismatch(one, other).in1, '.'));
}

bool Encloses(const Section& outer, const Section& inner) {
  return outer.path.empty() || (inner.path + ".").starts_with(outer.path + ".");
}

// Hydra's list of defaults may also hold entries that bring in nothing of a job's.
bool NamesAFile(const Value& value) {
  if (value.kind == Value::kText) return !value.text.empty() && value.text != "_self_";
  return value.kind == Value::kList && std::ranges::any_of(value.items, [](const Value& item) {
           return NamesAFile(item) || std::ranges::any_of(item.items, [](const Value& choice) {
                    return NamesAFile(choice) && !absl::StrContains(choice.key, "hydra/");
                  });
         });
}

// The place that an entry takes further settings from, or "".
std::string ReferenceIn(const Entry& entry) {
  const Value& value = *entry.value;
  const bool file = NamesAFile(value) &&
                    IsOneOf(entry.name, {"defaults", "_base_", "base_config", "extends", "include",
                                         "includes", "inherit", "inherits", "yaml_cfg"});
  const bool variable =
      value.text.starts_with('$') && (entry.name.ends_with("args") || entry.name == "overrides");
  if (!file && !variable) return "";
  return std::string(
      ErrorAt(value.line, file ? "the file" : "the variable", " that ", Quoted(entry.key), " names")
          .message());
}

// A document as a flat list of sections, the top level first.
class Outline {
 public:
  explicit Outline(const Keys& keys) : keys_(keys) { At(""); }

  const std::vector<Section>& sections() const { return sections_; }

  // The document must outlive this.
  absl::Status AddMap(const Value& map, const std::string& path) {
    At(path).map = &map;
    // Other programs take a repeated key's last value, so only one that holds settings matters.
    std::map<std::string_view, std::pair<int, bool>> seen;
    for (const Value& item : map.items) {
      const int before = found_;
      if (absl::Status status = AddEntry(item, path, map.kind); !status.ok()) return status;
      if (item.items.empty() || map.kind == Value::kFlags) continue;
      const auto [earlier, added] = seen.try_emplace(item.key, item.line, found_ > before);
      if (!added && (earlier->second.second || found_ > before)) {
        return DuplicateKey(item, item.key, earlier->second.first);
      }
    }
    return absl::OkStatus();
  }

 private:
  static std::string Joined(const std::string& path, std::string_view part) {
    constexpr size_t kLongestPart = 200;  // Each section below it holds a copy.
    return absl::StrCat(path, path.empty() || part.empty() ? "" : ".",
                        part.substr(0, kLongestPart));
  }

  Section& At(const std::string& path) {
    const auto [place, added] = index_.try_emplace(path, sections_.size());
    if (added) sections_.push_back({path});
    return sections_[place->second];
  }

  absl::Status AddEntry(const Value& item, std::string path, Value::Kind within) {
    std::string_view key = absl::StripPrefix(item.key, "--");
    while (key.starts_with('+')) key.remove_prefix(1);
    if (const size_t dot = key.rfind('.'); dot != key.npos) {
      path = Joined(path, key.substr(0, dot));
      key.remove_prefix(dot + 1);
    }
    const std::string name = FoldName(key);
    Section& section = At(path);
    section.entries.push_back({std::string(key), name, &item});
    if (keys_.IsMegatrons(name)) ++found_;
    if (keys_.IsSize(name) && (item.kind != Value::kMap || name == "mesh")) {
      int& line = keys_.IsMegatrons(name) ? section.size_line : section.own_size_line;
      if (line < 0) line = item.line;
    }
    const bool ours = path.empty() && IsOneOf(name, {"mesh", "lanes", "group_options"});
    return ours || within == Value::kFlags ? absl::OkStatus() : AddValue(item, Joined(path, key));
  }

  absl::Status AddValue(const Value& value, const std::string& path) {
    if (value.kind == Value::kMap) return AddMap(value, path);
    if (!path.empty() && keys_.IsSize(keys_.MentionedIn(value.text))) {
      Section& text = At(path);
      if (!std::exchange(text.is_text, true)) text.size_line = value.line;
    }
    for (size_t i = 0; i < value.items.size(); ++i) {
      const Value& item = value.items[i];
      const absl::Status status =
          AddValue(item, item.kind == Value::kText ? path : Joined(path, absl::StrCat(i)));
      if (!status.ok()) return status;
    }
    return absl::OkStatus();
  }

  const Keys& keys_;
  std::vector<Section> sections_;
  std::map<std::string, size_t> index_;
  int found_ = 0;  // Keys of Megatron's so far.
};

class Finder {
 public:
  Finder(const Keys& keys, const Outline& outline)
      : keys_(keys), sections_(outline.sections()), top_(sections_[0]) {
    for (const Section& section : sections_) {
      if (section.holds_layout()) layouts_.push_back(&section);
      if (section.holds_layout() || section.own_size_line >= 0) choices_.push_back(&section);
    }
  }

  bool found_sizes() const { return !layouts_.empty(); }

  absl::StatusOr<Finding> Find(std::string_view wanted) const {
    const absl::StatusOr<const Section*> chosen = wanted.empty() ? Only() : Named(wanted);
    if (!chosen.ok()) return chosen.status();
    const Section& section = **chosen;
    if (section.is_text) {
      return ErrorAt(section.size_line, section.Shown(),
                     " has Megatron's flags inside a text or a list, where they are not read; give "
                     "that command as a file of its own");
    }
    if (!IsOwn(section)) return Gather(section);
    if (absl::Status status = CheckOwn(section); !status.ok()) return status;
    Finding finding;
    if (section.map != nullptr) finding.entries = section.map->items;
    for (const Entry& entry : section.entries) {
      if (section.map == nullptr) finding.entries.push_back(entry.Copy());
    }
    return finding;
  }

 private:
  bool IsFlags(const Section& section) const {
    return &section == &top_ && top_.map->kind == Value::kFlags;
  }

  absl::StatusOr<const Section*> Only() const {
    if (layouts_.size() < 2) return layouts_.empty() ? &top_ : layouts_[0];
    return ErrorAt(0, layouts_.size(), " sections hold a layout: ", Listed(layouts_),
                   "; choose one with --section=NAME");
  }

  absl::StatusOr<const Section*> Named(std::string_view wanted) const {
    if (wanted == ".") return &top_;
    std::vector<const Section*> matches;
    for (const Section* section : choices_) {
      if (section->path == wanted) return section;
      if (section->path.ends_with(absl::StrCat(".", wanted)) ||
          section->path.starts_with(absl::StrCat(wanted, "."))) {
        matches.push_back(section);
      }
    }
    if (matches.size() == 1) return matches[0];
    if (choices_.empty()) {
      return ErrorAt(0, "no section holds a parallel size; leave out --section");
    }
    return ErrorAt(0, "the section ", Quoted(wanted),
                   matches.empty() ? " holds no layout" : " could be any of several",
                   "; choose from ", Listed(matches.empty() ? choices_ : matches));
  }

  // Whether a section is written for Cohort, so that each of its keys must be a setting.
  bool IsOwn(const Section& section) const {
    if (IsFlags(section)) return false;
    if (&section != &top_) return section.size_line < 0;
    if (layouts_.size() > (top_.holds_layout() ? 1 : 0)) return false;
    const auto known = std::ranges::count_if(
        top_.entries, [&](const Entry& entry) { return keys_.Find(entry.name) != nullptr; });
    return top_.size_line < 0 || top_.own_size_line >= 0 || 2 * known >= std::ssize(top_.entries);
  }

  // Names what a file is, where "unknown key" would mislead.
  absl::Status CheckOwn(const Section& section) const {
    for (const Entry& entry : section.entries) {
      const bool options = std::ranges::any_of(
          entry.value->items, [](const Value& field) { return IsGroupField(FoldName(field.key)); });
      if (!options || !IsOptionKey(entry.name)) continue;
      return ErrorAt(entry.value->line, entry.key,
                     " holds a group's NCCL options, as in Megatron's NCCL options file, and that "
                     "is no layout; name the file with nccl_communicator_config_path, or put "
                     "them under group_options");
    }
    if (&section != &top_ || found_sizes() || top_.map->items.empty()) return absl::OkStatus();
    const auto known = [&](const Value& item) { return keys_.Find(FoldName(item.key)) != nullptr; };
    const auto near = [&](const Value& item) {
      const std::string name = FoldName(item.key);
      return keys_.IsMisspelling(name) || keys_.ResemblesSize(name) ||
             std::ranges::count(kDerivedSizes, name) > 0 ||
             !NearestName(name, keys_.names()).empty();
    };
    const std::vector<Value>& items = top_.map->items;
    const auto unknown = std::ranges::find_if_not(items, known);
    if (unknown == items.end() || near(*unknown)) return absl::OkStatus();
    return ErrorAt(unknown->line, "unknown key ", Quoted(unknown->key),
                   ", and no layout is found: ", WhyNone());
  }

  std::string WhyNone() const {
    if (!choices_.empty()) {
      return absl::StrCat(
          "Cohort's short names count in a section only if it is chosen, and are in ",
          Listed(choices_), "; choose with --section=NAME");
    }
    for (const Section& section : sections_) {
      for (const Entry& entry : section.entries) {
        if (!MayMeanASize(entry)) continue;
        return absl::StrCat(Quoted(entry.key), " on line ", entry.value->line,
                            " is not Megatron's name for a size; give the sizes as tp, pp, cp and "
                            "ep, or as a mesh");
      }
    }
    for (const Entry& entry : top_.entries) {
      if (const std::string place = ReferenceIn(entry); !place.empty()) {
        return absl::StrCat("it may be in what is not read, ", place, "; give that instead");
      }
    }
    return "no section sets a size such as tensor_model_parallel_size; give the file that does, "
           "or sizes such as \"tp: 2\"";
  }

  bool MayMeanASize(const Entry& entry) const {
    return (keys_.ResemblesSize(entry.name) && entry.value->text != "1" &&
            entry.value->kind != Value::kNull) ||
           (entry.name.size() > Keys::kShortName && keys_.Find(entry.name) == nullptr &&
            keys_.IsMisspelling(entry.name));
  }

  // Whether the settings of a section with no sizes go with the chosen one, as an optimizer's do.
  bool Accompanies(const Section& section, const Section& chosen) const {
    return !section.holds_layout() && std::ranges::all_of(layouts_, [&](const Section* other) {
      return Nearness(section, *other) <= Nearness(section, chosen);
    });
  }

  bool IsSetting(const Entry& entry, const Section& section, const Section& chosen) const {
    if (IsFlags(section)) {
      return keys_.Find(entry.name) != nullptr || keys_.IsMisspelling(entry.name);
    }
    if (&section == &top_ && (IsOneOf(entry.name, {"world", "group_options"}) ||
                              (top_.own_size_line >= 0 && keys_.Find(entry.name) != nullptr))) {
      return true;
    }
    // Elsewhere these are a launcher's or some other worker's.
    if (entry.name == "local_world_size") return false;
    if (entry.name == "world_size") return &section == &chosen || &section == &top_;
    return keys_.IsMegatrons(entry.name) || (&section == &chosen && MayMeanASize(entry));
  }

  // Picks the layout's settings out of another program's.
  Finding Gather(const Section& chosen) const {
    Finding finding;
    std::vector<std::string> skipped;
    std::map<std::string_view, const Value*> taken;
    for (const Section& section : sections_) {
      if (&section != &chosen && !Accompanies(section, chosen)) continue;
      std::vector<std::string> names;
      for (const Entry& entry : section.entries) {
        if (!IsSetting(entry, section, chosen)) {
          if (IsFlags(section)) skipped.push_back("--" + entry.key);
          continue;
        }
        const auto [first, added] = taken.emplace(entry.name, entry.value);
        if (!added && !section.path.empty() && entry.value->kind == Value::kText &&
            first->second->text == entry.value->text) {
          continue;
        }
        finding.entries.push_back(entry.Copy());
        const int line = entry.value->line;
        names.push_back(
            absl::StrCat(entry.key, line > 0 ? absl::StrCat(" (line ", line, ")") : ""));
      }
      if (!names.empty() && !IsFlags(section)) {
        finding.notes.push_back(absl::StrCat("found in ",
                                             &section == &top_ ? "the top level" : section.Shown(),
                                             ": ", absl::StrJoin(names, ", ")));
      }
    }
    if (!IsFlags(chosen)) NoteUnset(finding);
    NoteSkipped(std::move(skipped), finding);
    finding.elsewhere = Elsewhere(chosen);
    return finding;
  }

  void NoteUnset(Finding& finding) const {
    std::vector<std::string_view> unset;
    for (const std::string_view size : kMainSizes) {
      const auto sets = [&](const Value& entry) {
        return keys_.Find(FoldName(entry.key)) == keys_.Find(size);
      };
      if (std::ranges::none_of(finding.entries, sets)) unset.push_back(size);
    }
    if (unset.empty()) return;
    finding.notes.push_back(absl::StrCat("the config does not set ", absl::StrJoin(unset, ", "),
                                         ", which have Megatron's defaults unless flags do"));
  }

  static void NoteSkipped(std::vector<std::string> flags, Finding& finding) {
    if (flags.empty()) return;
    // Those that the user may have taken for part of the layout come first.
    std::ranges::stable_partition(
        flags, [](const std::string& flag) { return absl::StrContains(flag, "parallel"); });
    finding.notes.push_back("ignored flags that Cohort does not use: " + Some(flags, " "));
  }

  std::string Elsewhere(const Section& chosen) const {
    for (const Section& section : sections_) {
      if (!Encloses(section, chosen) || IsFlags(section)) continue;
      for (const Entry& entry : section.entries) {
        if (std::string place = ReferenceIn(entry); !place.empty()) return place;
      }
    }
    return "";
  }

  const Keys& keys_;
  const std::vector<Section>& sections_;
  const Section& top_;
  std::vector<const Section*> layouts_;
  std::vector<const Section*> choices_;  // Also those with Cohort's short names.
};

// A command that shows no setting of ours is data parallel, unless it has a size by another name.
absl::Status CheckNoOtherSizes(const Value& flags, const Keys& keys) {
  for (const Value& flag : flags.items) {
    const std::string name = FoldName(flag.key);
    if (!keys.ResemblesSize(name.substr(name.rfind('.') + 1)) || flag.text == "1") continue;
    return ErrorAt(flag.line, "no layout is found, and ", Quoted(flag.key),
                   " is not Megatron's name for a size; give the sizes as --tp, --pp, --cp and "
                   "--ep, or as a mesh");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Finding> FindLayout(const Value& document, std::string_view section) {
  const Keys keys;
  absl::StatusOr<Command> command = Command();
  if (document.kind == Value::kFlags) command = ReadCommand(document, keys);
  if (!command.ok()) return command.status();
  Outline outline(keys);
  absl::Status status =
      outline.AddMap(document.kind == Value::kFlags ? command->entries : document, "");
  if (!status.ok()) return status;
  const Finder finder(keys, outline);
  absl::StatusOr<Finding> finding = finder.Find(section);
  if (!finding.ok()) return finding;
  if (finding->entries.empty()) status = CheckNoOtherSizes(command->entries, keys);
  if (!status.ok()) return status;
  if (finding->elsewhere.empty()) finding->elsewhere = command->other_file;
  if (finding->elsewhere.empty() && !finder.found_sizes() && section.empty()) {
    finding->elsewhere = command->suspect;
  }
  return finding;
}

}  // namespace cohort::internal
