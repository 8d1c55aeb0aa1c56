#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/types/span.h"

namespace cohort::internal {

// In lower case and with underscores for hyphens, so that spellings of one name compare equal.
std::string FoldName(std::string_view name);

bool IsOneOf(std::string_view name, std::initializer_list<std::string_view> names);

// Counts insertions, deletions, substitutions and swaps of neighbours. For short texts only.
size_t EditDistance(std::string_view a, std::string_view b);

// The known name that `name` most likely misspells, or "" if none is close.
std::string NearestName(std::string_view name, absl::Span<const std::string> known);

// A user's text, fit for an error message: in double quotes, on one line, and cut if it is long.
std::string Quoted(std::string_view text);

}  // namespace cohort::internal
