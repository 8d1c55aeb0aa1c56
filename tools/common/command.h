#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

// For tools that run the user's command.
namespace cohort::tools {

struct Ending {
  int status = 0;  // As a shell gives it: 128 plus the signal's number, 127 if not found.
  int signal = 0;  // That ended the command, if one did.
};

// Runs the command to its end, passing on the signals that this process is sent. They stay blocked
// afterwards, so that the tool can finish its reports. Any other thread must have them blocked.
// Other children that end meanwhile, such as adopted orphans, are reaped.
absl::StatusOr<Ending> RunCommand(std::string_view tool, std::vector<std::string> command);

// Ends this process as the command ended, with no core dump of its own.
void EndBy(int signal);

// The real path of a file that is built beside the running tool, or installed in ../lib.
absl::StatusOr<std::string> FindBesideTool(std::string_view file);

}  // namespace cohort::tools
