#pragma once

#include <string>

#include "topology/members.h"

namespace cohort::internal {

// The members that are not among `others`, and those that are.
Members Without(const Members& members, const Members& others);
Members Among(const Members& members, const Members& others);

bool AllAmong(const Members& members, const Members& others);
bool AnyAmong(const Members& members, const Members& others);

// "rank 3" or "ranks 0-2, 5".
std::string RanksText(const Members& ranks);

}  // namespace cohort::internal
