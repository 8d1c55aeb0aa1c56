#pragma once

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "gpu/status_macros.h"
#include "topology/members.h"

namespace cohort::internal {

// The same code and payloads with more words around the message. OK stays OK.
absl::Status Reworded(std::string_view before, const absl::Status& status,
                      std::string_view after = "");

// A status for which IsStale holds.
absl::Status StaleError(std::string_view message);

// A timeout from which AbsentRanks reads `absent`.
absl::Status AbsenceError(std::string_view message, const Members& absent);

// "rank 3" or "ranks 0-2, 5".
std::string RanksText(const Members& ranks);

// Runs code that may be the caller's, and turns an exception into a status.
absl::Status CatchingExceptions(absl::FunctionRef<absl::Status()> work);

}  // namespace cohort::internal
