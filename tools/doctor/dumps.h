#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "topology/members.h"

namespace cohort::tools::doctor {

// The files of Registry::Dump(), joined by the ids that all members share. Times are those of the
// rank's own clock, in microseconds.
struct Dumps {
  struct Attendance {
    std::string name;
    int64_t began = 0;
    bool finished = false;
    std::string error;
  };
  struct Call {
    Members members;
    std::map<int, Attendance> by_rank;
  };

  struct Operation {
    std::string kind;
    int64_t collective = 0;  // From 1; 0 for sends and receives.
    int64_t count = 0;
    int64_t element_bytes = 0;
    int64_t began = 0;
  };
  struct Transfers {
    int64_t sent = 0;
    int64_t received = 0;
  };
  struct Use {
    int64_t collectives = 0;
    std::vector<Operation> recent;
    std::map<int, Transfers> by_peer;
    std::string error;
  };
  struct Communicator {
    std::string name;
    Members members;
    std::map<int, Use> by_rank;
  };

  int size = 0;
  std::map<int, std::string> files;  // By rank.
  std::map<std::string, Call> calls;
  std::map<std::string, Communicator> communicators;
};

// The error has a line for each file that is refused, saying why.
absl::StatusOr<Dumps> ReadDumps(const std::vector<std::string>& paths);

}  // namespace cohort::tools::doctor
