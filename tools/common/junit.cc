#include "tools/common/junit.h"

#include "absl/strings/str_format.h"
#include "absl/strings/substitute.h"
#include "tools/common/output.h"

namespace cohort::tools {

void JunitSuite::Add(std::string_view name, Outcome outcome, std::string_view message,
                     std::string_view details) {
  constexpr const char* kTags[] = {"", "failure", "error", "skipped"};
  ++counts_[outcome];
  const std::string body = absl::Substitute(R"(<$0 message="$1">$2</$0>)", kTags[outcome],
                                            EscapeMarkup(message), EscapeMarkup(details));
  absl::StrAppendFormat(&cases_, "<testcase classname=\"%s\" name=\"%s\">%s</testcase>\n", tool_,
                        EscapeMarkup(name), outcome == kPassed ? "" : body);
}

std::string JunitSuite::Text(std::string_view output, std::optional<double> seconds) const {
  const auto [passed, failures, errors, skipped] = counts_;
  return absl::StrFormat(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "<testsuite name=\"%s\" tests=\"%d\" failures=\"%d\" errors=\"%d\" skipped=\"%d\"%s>\n"
      "%s<system-out>%s</system-out>\n</testsuite>\n</testsuites>\n",
      tool_, passed + failures + errors + skipped, failures, errors, skipped,
      seconds ? absl::StrFormat(" time=\"%.3f\"", *seconds) : "", cases_, EscapeMarkup(output));
}

}  // namespace cohort::tools
