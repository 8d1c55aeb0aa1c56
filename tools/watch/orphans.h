#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

namespace cohort::tools::watch {

// Makes this process the parent of whatever its children leave running, however they detach it.
// Make it before starting them. Whoever waits for them must reap any child, or zombies pile up.
class Orphans {
 public:
  Orphans();

  // Once the children have ended: gives the orphans a moment to follow, as helpers do, and
  // describes those that run on.
  std::vector<std::string> Survivors() const;

 private:
  // Names by id. A shell may have left children to this process, as for `2> >(tee log)`.
  const std::map<pid_t, std::string> inherited_;
};

}  // namespace cohort::tools::watch
