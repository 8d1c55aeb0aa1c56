#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "pg/types.h"
#include "topology/config.h"

namespace cohort {

// How multicast slots are shared out. They matter only where NVLS works; see docs/nvls.md.
struct NvlsOptions {
  // The slots that this registry may hold in one NVLink domain.
  int slots = 128;
  // How many of them a layout must leave for further groups, windows and symmetric memory.
  int reserve = 0;
  // Refuses what does not fit, even where groups could be made without NVLS instead.
  bool refuse_when_short = false;
  // Lets Cohort turn NVLS off for some groups on NCCL 2.29.7 to 2.31, by changing NCCL_NVLS_ENABLE
  // while it makes them. The process must start with NCCL_NO_CACHE=NCCL_NVLS_ENABLE, and no other
  // thread may read the environment or make a communicator during a lifecycle call.
  bool change_environment = false;
  // Tries the slots before NCCL does, since NCCL loses one each time it finds none.
  bool probe = true;
  // Names this rank's NVLink domain where one spans several nodes. Empty means the node.
  std::string domain = {};
};

// A registry's settings. `backend`, `sharing`, `nonblocking`, `connect`, `lazy`, `keep_idle` and
// the multicast budget must be equal on all ranks, and Create checks that.
struct Options {
  Backend backend = Backend::kAuto;
  Sharing sharing = Sharing::kLanes;
  // The CUDA device. Unset means this rank's place among the ranks of its node.
  std::optional<int> device = {};

  // How long a lifecycle call waits for other ranks, NCCL or the GPU. Past it, the call takes at
  // most 2 s more to find out who is missing and to abort.
  absl::Duration deadline = absl::Minutes(10);
  // How long a collective may take. Unset means `deadline`.
  std::optional<absl::Duration> collective_deadline = {};
  // Called on the watchdog's thread, once for each NCCL communicator that fails or is overdue. It
  // may call Dump and Abort, but not destroy the registry. Without one the watchdog aborts.
  std::function<void(const absl::Status&)> on_fault = {};
  // Records an event after each collective, which is how the watchdog sees one stuck on the GPU.
  // Without it, teardown waits for the whole device, or for `streams`.
  bool watch_streams = true;
  // Every stream on which the caller uses raw handles, launches graphs or touches symmetric
  // memory. Teardown then waits for these alone, not the whole device. They must outlive it.
  std::vector<Stream> streams = {};

  // Makes NCCL's communicators nonblocking, raw handles included, at 2 to 3 times the host time
  // for each call. NCCL may then launch a call that was cut short, so keep its stream until the
  // teardown has returned.
  bool nonblocking = false;
  // Connects each communicator when it is made, as WarmUp does, not at its first collective.
  bool connect = false;
  // Makes a group's communicator at its first use, which is then a lifecycle call of its members.
  bool lazy = false;
  // How many communicators that the new layout does not need Reconfigure may keep on each rank.
  int keep_idle = 0;
  // How many DestroyInBackground calls may be unfinished; one more waits for the oldest.
  int max_background = 4;

  NvlsOptions nvls = {};
};

// What Registry::NewGroup makes, besides its members. Equal on all of them.
struct GroupSpec {
  // For Find and for reports.
  std::string name = "group";
  // Groups of equal members and options in one lane share a communicator, as Options::sharing
  // allows. Empty keeps the group exclusive. The lanes of a layout are "model", "pipeline",
  // "gradients", "dispatch", "context" and "weights"; any other name makes a new one.
  std::string lane = {};
  GroupOptions options = {};
  // Works on host memory whatever the registry's backend.
  bool cpu = false;
};

}  // namespace cohort
