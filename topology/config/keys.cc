#include "topology/config/keys.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

std::string_view FirstName(const Setting& setting) {
  return setting.names.substr(0, setting.names.find(' '));
}

}  // namespace

Keys::Keys() {
  for (const Setting& setting : AllSettings()) {
    for (const std::string_view name : absl::StrSplit(setting.names, ' ')) {
      index_.emplace(name, &setting);
    }
  }
}

const Setting* Keys::Find(std::string_view name) const {
  const auto found = index_.find(name);
  return found != index_.end() ? found->second : nullptr;
}

std::vector<std::string> Keys::names() const {
  std::vector<std::string> names;
  names.reserve(index_.size());
  for (const auto& [name, setting] : index_) names.emplace_back(name);
  return names;
}

bool Keys::IsMegatrons(std::string_view name) const {
  const Setting* setting = Find(name);
  if (setting == nullptr) return false;
  if (setting->names != name) return name != FirstName(*setting);
  return !IsOneOf(name, {"order", "rank_offset", "group_options", "mesh", "groups", "lanes"});
}

bool Keys::IsSize(std::string_view name) const {
  const Setting* setting = Find(name);
  return setting != nullptr &&
         IsOneOf(FirstName(*setting), {"tp", "pp", "cp", "ep", "etp", "gtp", "egtp", "mesh"});
}

bool Keys::IsMisspelling(std::string_view name) const {
  return std::ranges::any_of(index_, [&](const auto& entry) {
    const std::string_view known = entry.first;
    if (IsOneOf(known, {"groups", "lanes"})) return false;  // Any program may have a --group.
    const size_t slack = known.size() > kShortName ? 2 : 1;
    return name.size() <= known.size() + slack && known.size() <= name.size() + slack &&
           EditDistance(name, known) <= slack;
  });
}

bool Keys::ResemblesSize(std::string_view name) const {
  if (Find(name) != nullptr || name == "data_parallel_size") return false;
  if (IsOneOf(name, {"tp_size", "pp_size", "cp_size", "ep_size", "etp_size"})) return true;
  // With a word in front, as in encoder_tensor_model_parallel_size, it is some other model's.
  const std::string_view first = name.substr(0, name.find('_'));
  return IsOneOf(first, {"tensor", "pipeline", "context", "expert", "model"}) &&
         (name.ends_with("_parallel_size") || name.ends_with("_parallel_degree"));
}

std::string_view Keys::MentionedIn(std::string_view text) const {
  if (text.size() <= kShortName) return "";
  const std::string folded = FoldName(text);
  for (const auto& [name, setting] : index_) {
    if (name.size() <= kShortName || !IsMegatrons(name)) continue;
    if (absl::StrContains(folded, absl::StrCat("__", name)) ||
        absl::StrContains(folded, absl::StrCat(name, "="))) {
      return name;
    }
  }
  return "";
}

}  // namespace cohort::internal
