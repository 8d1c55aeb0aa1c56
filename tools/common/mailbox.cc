#include "tools/common/mailbox.h"

#include <algorithm>

#include "base/status.h"

namespace cohort::tools {

void Lockstep::Regroup(std::vector<int> team, int epoch) {
  team_ = std::move(team);
  place_ = static_cast<int>(std::ranges::find(team_, job_.rank()) - team_.begin());
  epoch_ = epoch;
}

absl::StatusOr<Json> Lockstep::Union(Json mine) const {
  const auto rank_at = [&](int place) { return team_.empty() ? place : team_[place]; };
  for (int distance = 1; distance < size(); distance *= 2) {
    mailbox_.Post(rank_at((place_ + distance) % size()), Json::array({epoch_, mine}));
    const int from = rank_at((place_ - distance + size()) % size());
    std::optional<Mailbox::Message> theirs;
    COHORT_RETURN_IF_ERROR(wait_(from, [&] {
      theirs = mailbox_.Poll(from);
      return theirs && theirs->value.is_array() && theirs->value[0] == epoch_;
    }));
    if (theirs->value[1].is_object()) mine.update(theirs->value[1]);
  }
  return mine;
}

absl::StatusOr<bool> Lockstep::Any(bool mine) const {
  COHORT_ASSIGN_OR_RETURN(const Json all, Union(mine ? Json{{"yes", true}} : Json()));
  return !all.empty();
}

absl::StatusOr<Json> Lockstep::FromFirstRank(const Json& value) const {
  COHORT_ASSIGN_OR_RETURN(Json all, Union(rank() == 0 ? Json{{"first", value}} : Json()));
  return all["first"];
}

absl::Status Lockstep::CheckSame(std::map<std::string, std::string> settings,
                                 std::string_view advice) const {
  COHORT_ASSIGN_OR_RETURN(const Json first, FromFirstRank(settings));
  for (const auto& item : first.items()) settings.try_emplace(item.key());
  Json mine;
  for (const auto& [name, value] : settings) {
    const std::string theirs = first.value(name, "");
    if (value == theirs) continue;
    mine[name] = absl::StrCat("the ranks disagree on ", name, ": rank 0 has \"", theirs,
                              "\" and rank ", job_.rank(), " has \"", value, "\"; ", advice);
    break;
  }
  COHORT_ASSIGN_OR_RETURN(const Json all, Union(mine));
  return all.empty() ? absl::OkStatus() : Usage(all.front().get<std::string>());
}

}  // namespace cohort::tools
