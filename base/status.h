#pragma once

#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define COHORT_RETURN_IF_ERROR(expression)                                                    \
  do {                                                                                        \
    if (absl::Status cohort_status = (expression); !cohort_status.ok()) return cohort_status; \
  } while (false)

// Declares or assigns `target` from a StatusOr, or returns its error.
#define COHORT_ASSIGN_OR_RETURN(target, ...) \
  COHORT_ASSIGN_VIA(COHORT_JOIN(cohort_result_, __LINE__), target, __VA_ARGS__)

#define COHORT_ASSIGN_VIA(result, target, ...) \
  auto result = (__VA_ARGS__);                 \
  if (!result.ok()) return result.status();    \
  target = *std::move(result)
#define COHORT_JOIN(a, b) COHORT_JOIN_EXPANDED(a, b)
#define COHORT_JOIN_EXPANDED(a, b) a##b

namespace cohort::internal {

// The same code and payloads with more words around the message. OK stays OK.
absl::Status Annotate(std::string_view before, const absl::Status& status,
                      std::string_view after = "");

// Runs code that may be the caller's, and turns an exception into a status.
absl::Status CatchingExceptions(absl::FunctionRef<absl::Status()> work);

}  // namespace cohort::internal
