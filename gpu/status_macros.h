#pragma once

#include <utility>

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
