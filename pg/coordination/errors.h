#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "pg/coordination/rank_sets.h"
#include "pg/report.h"

namespace cohort::internal {

// A status for which IsStale holds.
absl::Status StaleError(std::string_view message);

// A timeout from which AbsentRanks reads `absent`.
absl::Status AbsenceError(std::string_view message, const Members& absent);

// Any other status from which it reads them.
absl::Status Naming(const Members& absent, absl::Status status);

// Marks a status as caused by a change in who is there, so that a change of ranks starts again.
absl::Status Upheaval(absl::Status status);
bool IsUpheaval(const absl::Status& status);

}  // namespace cohort::internal
