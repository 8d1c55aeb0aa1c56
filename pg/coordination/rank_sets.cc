#include "pg/coordination/rank_sets.h"

#include <vector>

#include "absl/strings/str_cat.h"

namespace cohort::internal {

// A healthy job's sets are mostly equal or empty. Those cases take no time, however large it is.
Members Without(const Members& members, const Members& others) {
  if (others.empty()) return members;
  if (members == others) return {};
  std::vector<int> ranks = members.ToVector();
  std::erase_if(ranks, [&](int rank) { return others.Contains(rank); });
  return *Members::Of(ranks);
}

Members Among(const Members& members, const Members& others) {
  return Without(members, Without(members, others));
}

bool AllAmong(const Members& members, const Members& others) {
  return members.size() <= others.size() && Without(members, others).empty();
}

bool AnyAmong(const Members& members, const Members& others) {
  return Without(members, others).size() < members.size();
}

std::string RanksText(const Members& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", ranks.ToString());
}

}  // namespace cohort::internal
