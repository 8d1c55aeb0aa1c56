#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pg/group.h"
#include "pg/types.h"
#include "topology/config.h"

namespace cohort {

// How multicast slots are shared out. They matter only where NVLS works; see docs/nvls.md.
struct NvlsOptions {
  // The slots that this registry may hold in one NVLink domain. Where the domain spans nodes, the
  // default stands for a rack's 1,024.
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
  // Names this rank's NVLink domain. Empty means the node, or the fabric that joins it to others.
  std::string domain = {};
  // Has each teardown compare the driver's own count of multicast objects with the ledger's; see
  // Report::verified. It takes CUPTI, which a profiler then cannot have.
  bool verify = false;
};

// Something that has happened to a registry.
struct Event {
  absl::Time time;
  // A lifecycle call that has returned, such as "Initialize". Or, in small letters: "first use" or
  // "fault", of a communicator; "lost", "left" or "joined", of ranks; or "dump", if one failed.
  std::string name;
  std::string group = {};  // If it concerns one.
  Members ranks = {};      // Those that it is about, or that its cause names.
  absl::Status cause = {};
  absl::Duration elapsed = {};  // Of a call.
};

// A registry's settings. `backend`, `sharing`, `nonblocking`, `connect`, `lazy`, `warm`,
// `keep_idle`, `watch_ranks`, `spares`, `secret` and the multicast budget must be equal on all
// ranks, and Create checks that.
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
  // Called before a forced teardown stops NCCL communicators, whatever its cause, with the groups
  // whose work it may cut short. A thread that waits for the GPU is still waiting then, so a
  // framework can keep it from using the results. It runs on a thread of Cohort's, may make no
  // lifecycle call, and is waited for up to 2 s.
  std::function<void(const absl::Status& cause, absl::Span<const Group> cut_short)> before_abort =
      {};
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
  // How many communicators without a group Recycle and Reconfigure may keep on each rank.
  int keep_idle = 0;
  // How many DestroyInBackground calls may be unfinished; one more waits for the oldest.
  int max_background = 4;

  NvlsOptions nvls = {};

  // Splits a layout's NCCL communicators from one parent for each lane, which Destroy spares. They
  // then neither connect again nor wait for NCCL's teardown. All groups of a lane need one order of
  // calls, and when one is aborted, all parents and the layout go with it. It has no effect
  // together with `lazy` or `nonblocking`.
  bool warm = false;

  // Going on after a failure; see docs/recovery.md.

  // A fault ends only its communicator, the groups that share it, and those whose work may be
  // queued behind its own. That happens with or without `on_fault`.
  bool contain_faults = false;
  // Ranks watch one another from a thread, and all learn of a dead or frozen one within 2 s. It
  // implies `contain_faults`. On MPI it needs MPI_THREAD_MULTIPLE.
  bool watch_ranks = false;
  // The last so many ranks have no place in a layout, and call StandBy. It implies `watch_ranks`.
  int spares = 0;
  // Lets processes that give the same join over the store. It implies `watch_ranks`.
  std::string secret = {};
  // Told of each lifecycle call on the caller's thread, and of all else on threads of Cohort's,
  // perhaps at the same time. It may make no lifecycle call.
  std::function<void(const Event&)> on_event = {};
  // After a fault or a timeout on any rank, each rank writes its Dump there as dump.RANK.json.
  // Empty means the variable COHORT_DUMP_FOLDER, if that is set.
  std::string dump_folder = {};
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
  // With Options::lazy on the NCCL backend, makes NewGroup local, and the release too if the group
  // was never used. Members then compare their settings and take multicast slots at the first use.
  // It shares only with other deferred groups.
  bool deferred = false;
  // Makes members[i] the group's rank i. Without it, the members are sorted.
  bool keep_order = false;
};

// One of the groups that Registry::NewGroups makes.
struct GroupRequest {
  std::vector<int> members;
  GroupSpec spec = {};
};

}  // namespace cohort
