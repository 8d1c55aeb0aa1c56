#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "topology/members.h"

namespace cohort {

// What became of this rank's resources in a teardown, or what it holds now.
struct Report {
  enum Outcome {
    kReleased,  // Given back in good order.
    kAborted,   // Given back by force.
    kStranded,  // Should be gone, but could not be given back. `detail` says why.
    kHeld,      // Alive and in use, or spared.
    kIdle,      // Kept by Recycle or Reconfigure for a later group.
    kAsleep,    // Suspended. `bytes` and `slots` are what it still holds.
    kReleasing  // A background teardown has it, or MPI waits for other members to release it.
  };

  struct Item {
    // "group", "communicator", "graph", "buffer", "window", "callback", "symmetric-memory",
    // "staging", "stream", a stuck "thread", or what NCCL or MPI kept: "multicast-slot",
    // "nccl-bootstrap", "mpi-request", "mpi-communicator".
    std::string kind;
    std::string name;
    std::string site;  // Where the caller asked for it.
    Outcome outcome = kHeld;
    std::string detail = {};
    std::vector<std::string> groups = {};  // That it serves or hangs on.
    size_t bytes = 0;                      // Where Cohort or NCCL can tell.
    int slots = 0;                         // Multicast slots in this NVLink domain, at most.
    absl::Duration made_in = {};           // Of a communicator: creating and connecting.
  };

  // Whether no release failed and nothing is stranded. A forced teardown can be clean.
  bool clean() const;
  int Count(std::string_view kind, Outcome outcome) const;
  // A line of counts, then a line for each problem.
  std::string ToString() const;
  // With a format_version; see docs/reports.md.
  std::string ToJson() const;

  std::vector<Item> items;  // In the order of release.
  // Why the teardown went by abort, or OK if it did not.
  absl::Status forced;
  // The first release that failed, or why the call was refused and released nothing.
  absl::Status error;
  absl::Duration elapsed;
  // Set under the option nvls.verify. OK if the driver's count of multicast objects was compared
  // with the ledger's, so that any surplus is among the items. Otherwise why it is unchecked.
  std::optional<absl::Status> verified;
};

// The ranks that a status names as silent or lost, if any.
Members AbsentRanks(const absl::Status& status);

// Whether the status came from a handle whose resource has been released.
bool IsStale(const absl::Status& status);

}  // namespace cohort
