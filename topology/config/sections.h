#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "topology/config/document.h"

// Finds the layout in a document, which may be another program's and hold much else.
namespace cohort::internal {

struct Finding {
  // The entries that must be settings. One that is not is a typo, for the caller to refuse.
  std::vector<Value> entries = {};
  // Where they were found, and what was passed over.
  std::vector<std::string> notes = {};
  // If a part of the layout may be somewhere that was not read, says where, with the line.
  std::string elsewhere = {};
};

// `document` is a map or flags. `section` is a dotted path or its end, "." for the top level, or
// empty if the document is to hold just one layout.
absl::StatusOr<Finding> FindLayout(const Value& document, std::string_view section);

}  // namespace cohort::internal
