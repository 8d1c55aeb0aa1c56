#pragma once

#include <string>
#include <vector>

#include "tools/switch/pool.h"

namespace cohort::tools::nvswitch {

// What happened on the node, once the command has ended.
struct Summary {
  // Held to the end of a process, or still held by one that outlives the command.
  int slots_left() const { return pool.abandoned_slots + pool.slots_in_use; }
  int objects_left() const { return pool.abandoned_objects + pool.objects; }

  std::vector<std::string> Lines() const;
  std::string Json() const;

  std::string gpu;
  Kernels kernels = Kernels::kRun;
  int status = 0;  // The command's.
  CohortSwitchPool pool = {};
  Pool::Incidents incidents;
};

// Says what is real and what is emulated.
std::string Introduction(const std::string& gpu, Kernels kernels);

}  // namespace cohort::tools::nvswitch
