#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "pg/core/ledger.h"
#include "pg/core/operation.h"
#include "pg/core/recorder.h"
#include "topology/config.h"

namespace cohort::internal {

struct CommunicatorSpec {
  std::string name;
  std::string site;
  Members members;
  int rank = 0;  // This rank's place among them.
  Backend backend = Backend::kHost;
  GroupOptions options = {};
  uint64_t id = 0;  // The same on all members.
  absl::Duration collective_deadline = absl::InfiniteDuration();
  std::optional<intptr_t> borrowed = {};  // The caller's handle, which is never released.
};

// One native communicator, from before its creation until after its release. Calls take turns, and
// nothing is freed while a thread is inside one.
//
// It ends either by Finalize and Release, or by Fail and Abort, which may also follow Finalize but
// never Release. All but Fail and the accessors may block, and belong on a worker.
class Communicator : public Resource {
 public:
  explicit Communicator(CommunicatorSpec spec);

  const CommunicatorSpec& spec() const { return spec_; }
  const std::shared_ptr<History>& history() const { return history_; }

  // `ids` are NCCL's unique ids; the host backend needs none.
  absl::Status Create(const std::vector<std::string>& ids);
  // A deadline of 0 is the spec's.
  absl::Status Run(const Operation& operation, int64_t deadline_nanos = 0);
  // From now on, work can reach the communicator unseen.
  absl::StatusOr<intptr_t> Expose();
  bool exposed() const { return exposed_; }
  // Whether a collective has run on it, which is the same on all members, or anything at all has.
  bool connected() const { return connected_; }
  bool used() const { return used_; }
  bool in_call() const { return call_began().has_value(); }

  // Whether all work that Cohort has seen is done; an error if it never will be.
  absl::StatusOr<bool> Drained();
  // Whether only waiting for the device, or for the caller's streams, can tell that work is done.
  virtual bool HasUnseenWork() const { return false; }
  // The CUDA graphs that captured it through Cohort and still exist.
  virtual int LiveGraphs() const { return 0; }
  // For the watchdog: an error if work on it has failed or is overdue.
  virtual absl::Status Check(absl::Time /*now*/) { return absl::OkStatus(); }

  virtual absl::Status Finalize() { return absl::OkStatus(); }
  // Stops all work at once, but frees nothing until `may_free` has been notified.
  virtual absl::Status Abort(const Signal& may_free) = 0;
  // What the backend keeps for good although the communicator is gone: a kind and a reason.
  virtual std::optional<std::pair<std::string, std::string>> Residue() const { return {}; }

  // Refuses further work, and frees threads that wait in Cohort's own code. The first cause stands.
  void Fail(const absl::Status& cause);
  absl::Status failure() const;
  // Makes threads that wait in Cohort's own code give up by then.
  void Hurry(absl::Time until) { hurry_until_ = absl::ToUnixNanos(until); }

  void set_idle(bool idle) { idle_ = idle; }
  void Describe(Report::Item& item) const override;

 protected:
  // These run with `call_mutex_` held.
  virtual absl::Status DoCreate(const std::vector<std::string>& ids) = 0;
  virtual absl::Status DoRun(const Operation& operation) = 0;
  // OK while there is a native communicator that takes work.
  virtual absl::Status Ready() const = 0;
  virtual intptr_t native() const = 0;
  virtual absl::StatusOr<bool> QueuedWorkDone() { return true; }

  bool failed() const { return failed_; }
  absl::Status Gone() const;
  // When the operation that a thread is inside began.
  std::optional<absl::Time> call_began() const;
  int64_t call_began_nanos() const { return call_began_.load(std::memory_order_relaxed); }
  // Of the latest operation.
  absl::Duration deadline() const;
  absl::Status Overdue() const;
  // For a thread that waits inside an operation.
  absl::Status CheckInTime() const;

  std::mutex call_mutex_;

 private:
  // What every operation touches comes first, beside the mutex.
  const std::shared_ptr<History> history_;
  std::atomic<int64_t> call_began_ = 0;
  std::atomic<int64_t> deadline_nanos_ = 0;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> connected_ = false;
  std::atomic<bool> used_ = false;
  std::atomic<bool> exposed_ = false;
  std::atomic<bool> idle_ = false;
  std::atomic<int64_t> making_nanos_ = 0;
  std::atomic<int64_t> hurry_until_ = INT64_MAX;
  mutable std::mutex failure_mutex_;
  absl::Status failure_;
  const CommunicatorSpec spec_;
};

}  // namespace cohort::internal
