#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "gpu/nccl_settings.h"
#include "pg/core/job.h"
#include "pg/core/ledger.h"
#include "pg/core/mailbox.h"
#include "pg/core/recorder.h"
#include "pg/registry.h"

namespace cohort::internal {

struct Gpu;

// Lets one lifecycle call run at a time, and an Abort go first.
class Turn {
 public:
  // False if `until` came first.
  bool Take(absl::Time until, bool abort);
  void Give();

  // From Announce to Withdraw, the call that has the turn sees `interruption` and winds up.
  void AnnounceAbort(const absl::Status& cause);
  void WithdrawAbort();
  absl::Status interruption() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool taken_ = false;
  int aborts_ = 0;
  absl::Status cause_;
};

// This rank's part in its NVLink domain's budget; see slots.cc.
struct SlotBook {
  int capacity = 0;   // The budget, or less where a probe found less.
  double credit = 0;  // What this rank may hold beyond an even share. It sums to 0 over the domain.
  double proven = 0;  // The share for which a probe has found room.
};

// A registry's state. The functions of the neighbouring files work on it, each inside a Session.
struct Core : std::enable_shared_from_this<Core> {
  // Fixed once Start has returned.
  Options options;
  Registry::Info info;
  const pid_t process = getpid();
  const std::thread::id creator = std::this_thread::get_id();
  std::shared_ptr<Mailbox> mailbox;
  bool bootstrap_thread_safe = false;
  gpu::NcclEnvironment nccl_environment;
  Members domain;          // The ranks in this one's NVLink domain.
  int creation_width = 1;  // See pacing.h.

  // Thread-safe.
  const std::shared_ptr<Signal> signal = std::make_shared<Signal>();  // Any job's end.
  const std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  Ledger ledger;
  Turn turn;

  // For whoever has the turn.
  std::shared_ptr<Gpu> gpu;  // Null on the host backend.
  Members ranks;             // What "all ranks" means.
  SlotBook slots;
  int64_t layouts_made = 0;
  bool exited = false;  // The process's exit has joined the registry's threads.
  std::vector<std::shared_ptr<Job>> background;  // Teardowns, oldest first.
  std::vector<std::function<void()>> deferred;   // Work that waits for a thread that may call MPI.
  // What the watchdog, or a call that Abort interrupted, has aborted. The next Destroy or Abort
  // reports it, unless a new layout comes first.
  Report untold;
};

// Starts a job with the device current, and unable to disturb a graph capture.
std::shared_ptr<Job> StartJob(Core& core, const std::shared_ptr<Gpu>& gpu, std::string what,
                              std::function<absl::Status()> work,
                              Job::Where where = Job::kOnWorker);

}  // namespace cohort::internal
