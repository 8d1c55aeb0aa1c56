#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

namespace cohort::tools {

// A report in JUnit's XML, with one suite that is named after the tool.
class JunitSuite {
 public:
  enum Outcome { kPassed, kFailure, kError, kSkipped };

  explicit JunitSuite(std::string tool) : tool_(std::move(tool)) {}

  // A case that passed shows neither text.
  void Add(std::string_view name, Outcome outcome, std::string_view message = "",
           std::string_view details = "");
  std::string Text(std::string_view output, std::optional<double> seconds = std::nullopt) const;

 private:
  std::string tool_;
  std::string cases_;
  std::array<int, 4> counts_ = {};  // By outcome.
};

}  // namespace cohort::tools
