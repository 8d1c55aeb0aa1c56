#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "topology/config/document.h"
#include "topology/config/keys.h"

namespace cohort::internal {

// What a command line says, and what it may leave unsaid.
struct Command {
  // The flags, and each name=value override as one more entry.
  Value entries = {Value::kFlags};
  // Each of these is empty, or names a place that was not read, with its line.
  std::string other_file = {};  // A config file, which may add to a layout.
  std::string suspect = {};     // What may hold the layout if the command shows none.
};

// Refuses what hides flags of ours, and a layout that is spread over several commands.
absl::StatusOr<Command> ReadCommand(const Value& flags, const Keys& keys);

}  // namespace cohort::internal
