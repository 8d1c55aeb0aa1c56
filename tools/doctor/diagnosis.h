#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tools/common/cli.h"
#include "tools/common/output.h"

namespace cohort::tools::doctor {

using Ranks = std::set<int>;
// Who holds each value of something.
using Holders = std::map<std::string, Ranks>;

struct Finding {
  enum Severity { kError, kWarning, kNote };

  std::string id;  // For machines; docs/doctor.md lists them.
  Ranks ranks;     // Where to look.
  std::string what;
  std::string advice;
  Severity severity = kError;
  int exit_status = kExitFailure;  // Counts for errors alone.
  std::string group = {};          // The communicator's name, if it is about one.
};

struct Diagnosis {
  int ranks = 0;
  std::map<std::string, Holders> facts = {};
  std::vector<Finding> findings = {};  // The first to act on comes first.

  // That of the first error.
  int exit_status() const {
    for (const Finding& finding : findings) {
      if (finding.severity == Finding::kError) return finding.exit_status;
    }
    return kExitClean;
  }
};

inline std::string RanksText(const Ranks& ranks) {
  return tools::RanksText({ranks.begin(), ranks.end()});
}

// "a on rank 0 but b on ranks 1-3".
inline std::string HoldersText(const Holders& holders) {
  constexpr size_t kMostShown = 4;
  std::string text;
  size_t shown = 0;
  for (const auto& [value, ranks] : holders) {
    if (shown == kMostShown) return absl::StrCat(text, ", and ", holders.size() - shown, " more");
    absl::StrAppend(&text, shown++ == 0 ? "" : " but ", value, " on ", RanksText(ranks));
  }
  return text;
}

}  // namespace cohort::tools::doctor
