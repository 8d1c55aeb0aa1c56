#include "topology/names.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace cohort::internal {
namespace {

constexpr size_t kLongestName = 80;

}  // namespace

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> table((a.size() + 1) * (b.size() + 1));
  const auto at = [&](size_t i, size_t j) -> size_t& { return table[i * (b.size() + 1) + j]; };
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        at(i, j) = i + j;
        continue;
      }
      at(i, j) = std::min(
          {at(i - 1, j) + 1, at(i, j - 1) + 1, at(i - 1, j - 1) + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        at(i, j) = std::min(at(i, j), at(i - 2, j - 2) + 1);
      }
    }
  }
  return table.back();
}

bool IsOneOf(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

std::string FoldName(std::string_view name) {
  std::string folded = absl::AsciiStrToLower(name);
  std::replace(folded.begin(), folded.end(), '-', '_');
  return folded;
}

std::string NearestName(std::string_view name, absl::Span<const std::string> known) {
  if (name.size() > kLongestName) return "";
  const std::string folded = FoldName(name);
  std::string nearest;
  std::string extended;  // Begins with the name, which may be an abbreviation.
  size_t least = std::max<size_t>(1, (name.size() + 1) / 3) + 1;
  for (const std::string& candidate : known) {
    const std::string other = FoldName(candidate);
    if (const size_t distance = EditDistance(folded, other); distance < least) {
      least = distance;
      nearest = candidate;
    }
    if (extended.empty() && name.size() >= 3 && absl::StartsWith(other, folded)) {
      extended = candidate;
    }
  }
  return nearest.empty() ? extended : nearest;
}

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kLongestName)),
                      text.size() > kLongestName ? "...\"" : "\"");
}

}  // namespace cohort::internal
