#pragma once

#include <climits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cohort::tools::nvswitch {

// What to do to some calls of one multicast function. See docs/switch.md for the syntax.
struct Fault {
  enum Caller { kAnyone, kNccl, kProgram };
  enum Action { kError, kDelay, kHang, kExit };

  // Counts a call if it is of the kind that this fault is about, and says whether to strike it.
  bool Strikes(std::string_view function, int gpu, bool by_nccl);

  std::string call;
  unsigned gpus = ~0u;  // A bit for each.
  Caller caller = kAnyone;
  int first = 1;
  int last = INT_MAX;
  Action action = kError;
  int value = 0;  // The error code, the milliseconds or the exit status.
  int seen = 0;
};

// Reads faults that semicolons separate. On failure, says why in `problem`.
std::optional<std::vector<Fault>> ParseFaults(std::string_view text, std::string& problem);

}  // namespace cohort::tools::nvswitch
