#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "base/status.h"

#define EXPECT_OK(...) EXPECT_EQ(::cohort::test::StatusOf(__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK(...) ASSERT_EQ(::cohort::test::StatusOf(__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK_AND_ASSIGN(target, ...)              \
  auto COHORT_JOIN(result_, __LINE__) = (__VA_ARGS__); \
  ASSERT_OK(COHORT_JOIN(result_, __LINE__));           \
  target = *std::move(COHORT_JOIN(result_, __LINE__))

namespace cohort::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Whether the text holds every part.
inline testing::AssertionResult Mentions(std::string_view text,
                                         std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string_view::npos) {
      return testing::AssertionFailure() << "no \"" << part << "\" in: " << text;
    }
  }
  return testing::AssertionSuccess() << text;
}

// Whether a Status or StatusOr is an error whose text, code name included, holds every part.
template <typename Result>
testing::AssertionResult Fails(const Result& result,
                               std::initializer_list<std::string_view> parts) {
  const absl::Status status = StatusOf(result);
  if (status.ok()) return testing::AssertionFailure() << "it succeeded";
  return Mentions(status.ToString(absl::StatusToStringMode::kWithNoExtraData), parts);
}

}  // namespace cohort::test
