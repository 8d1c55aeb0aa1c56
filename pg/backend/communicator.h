#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "pg/backend/fence.h"
#include "pg/backend/flight_recorder.h"
#include "pg/backend/operation.h"
#include "pg/ledger/resource.h"
#include "topology/config.h"

namespace cohort::internal {

inline constexpr std::string_view kGraphAdvice =
    "destroy the graph and its executables first, or hand them to AttachGraph";
inline constexpr std::string_view kBorrowAdvice =
    "; list its members as registry ranks, and use BorrowInOrder if they do not ascend";

struct CommunicatorSpec {
  // The registry rank of a rank within the communicator, and those of all.
  int RankAt(int place) const { return order.empty() ? members[place] : order[place]; }
  std::vector<int> Ranks() const { return order.empty() ? members.ToVector() : order; }

  std::string name;
  std::string site;
  Members members;
  std::vector<int> order = {};  // The members by their rank within it, unless that is ascending.
  int rank = 0;                 // This rank's, within it.
  Backend backend = Backend::kHost;
  GroupOptions options = {};
  uint64_t id = 0;  // The same on all members.
  absl::Duration collective_deadline = absl::InfiniteDuration();
  std::optional<intptr_t> borrowed = {};  // The caller's handle, which is never released.
  bool is_parent = false;                 // Of a warm lane: it is only ever split.
};

// The caller's memory, registered with one communicator.
class Registration : public Resource {
 public:
  enum Kind { kBuffer, kWindow };

  using Resource::Resource;

  // Whether the backend would take it. Does not block.
  virtual absl::Status Check() const = 0;
  // Blocks. For a window it is collective.
  virtual absl::Status Register() = 0;
};

// One native communicator, from before its creation until after its release. Calls take turns, and
// nothing is freed while a thread is inside one.
//
// It ends either by Finalize and Release, or by Fail and Abort, which may also follow Finalize but
// never Release. All that return a status may block, and but for Run belong on a worker.
class Communicator : public Resource, public std::enable_shared_from_this<Communicator> {
 public:
  // The ledger's key for those that call MPI.
  static constexpr uint64_t kCallsMpiKey = 1;

  Communicator(CommunicatorSpec spec, bool calls_mpi);

  const CommunicatorSpec& spec() const { return spec_; }
  const std::shared_ptr<History>& history() const { return history_; }

  // A unique id, for backends whose creation needs them. It may hold a thread and a socket until
  // all members have used it.
  virtual absl::StatusOr<std::string> MakeId() { return ""; }
  // A child takes no ids. Its creation is a split, which every member of the parent must join, one
  // split at a time.
  absl::Status Create(const std::vector<std::string>& ids);
  // Null unless it is a child. A family shares connections and one abort flag.
  virtual const Communicator* parent() const { return nullptr; }
  // Connects and binds all that collectives of any size will need. Collective.
  virtual absl::Status Connect(const std::function<void(Leftover)>& /*report*/) {
    return absl::OkStatus();
  }

  // A deadline of 0 is the spec's. The operation must pass the fence, if there is one.
  absl::Status Run(const Operation& operation, int64_t deadline_nanos = 0, Fence* fence = nullptr);
  // Of the latest operation that passed a fence.
  Fence::Origin origin() const { return {last_thread_, last_stream_}; }
  // Gives the native handle. From now on, work can reach the communicator unseen.
  absl::StatusOr<intptr_t> Expose();
  // One that is yet to be registered. Null if the backend has no such thing.
  virtual std::shared_ptr<Registration> NewRegistration(Registration::Kind /*kind*/,
                                                        void* /*buffer*/, size_t /*bytes*/,
                                                        const Site& /*site*/) {
    return nullptr;
  }
  // NCCL makes one multicast object for all of a communicator's windows.
  bool has_window_slot() const { return has_window_slot_; }
  void set_has_window_slot() { has_window_slot_ = true; }
  // Give back its device memory, and take it again. Collective.
  virtual absl::Status Suspend() { return absl::OkStatus(); }
  virtual absl::Status Resume() { return absl::OkStatus(); }

  bool exposed() const { return exposed_; }
  bool in_call() const { return call_began().has_value(); }
  // Whether all work that Cohort has seen is done; an error if it never will be. Does not block.
  absl::StatusOr<bool> Drained();
  // The opposite, even after a failure. Safe while it is being freed.
  virtual bool HasUnfinishedWork() const { return in_call(); }
  // Whether only waiting for the device, or for the caller's streams, can tell that work is done.
  virtual bool HasUnseenWork() const { return false; }
  // Whether a CUDA graph has ever captured it through Cohort. Blocked tells whether one exists.
  virtual bool ever_captured() const { return false; }
  // For the watchdog: an error if work on it has failed or is overdue.
  virtual absl::Status Check(Instant /*now*/) { return absl::OkStatus(); }

  virtual bool needs_finalize() const { return false; }
  virtual absl::Status Finalize() { return absl::OkStatus(); }
  // Stops all work at once, but frees nothing that work may use until `may_free` is notified.
  virtual absl::Status Abort(const Signal& may_free) = 0;
  // Helps the Residue go, where that takes the other members' aborts. For a thread that may call
  // MPI.
  virtual void AwaitResidue(Instant /*until*/) const {}

  // Refuses further work, and frees threads that wait in Cohort's own code. The first cause stands.
  void Fail(const absl::Status& cause);
  absl::Status failure() const;
  // True once, for the one who is to tell of the failure.
  bool FirstToTell() { return !told_.exchange(true); }
  // Makes threads that wait in Cohort's own code give up by then.
  void Hurry(Instant until) { hurry_until_ = until.nanos(); }

  // The member that has aborted it with work in flight, or -1. Set the source before its creation.
  int cut_short_by() const { return *cut_short_by_; }
  void set_cut_short_by(std::shared_ptr<const std::atomic<int>> by) {
    cut_short_by_ = std::move(by);
  }

  void set_idle(bool idle) { idle_ = idle; }
  void Describe(Report::Item& item) const override;
  std::string WhyStuck() const override;

 protected:
  virtual absl::Status DoCreate(const std::vector<std::string>& ids)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) = 0;
  virtual absl::Status DoRun(const Operation& operation)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) = 0;
  // OK while there is a native communicator that takes work.
  virtual absl::Status Ready() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) = 0;
  virtual intptr_t DoExpose() ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) = 0;
  virtual absl::StatusOr<bool> QueuedWorkDone() ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) {
    return true;
  }

  // Whether a collective has run on it, which is the same on all members, or anything at all has.
  bool connected() const { return connected_; }
  bool used() const { return used_; }
  bool failed() const { return failed_; }
  absl::Status Gone() const;
  // When the operation that a thread is inside began.
  std::optional<Instant> call_began() const;
  int64_t call_began_nanos() const { return call_began_.load(std::memory_order_relaxed); }
  // Of the latest operation.
  absl::Duration deadline() const;
  absl::Status Overdue() const;
  // For a thread that waits inside an operation.
  absl::Status CheckInTime() const;

  Mutex call_mutex_;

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
  std::atomic<bool> has_window_slot_ = false;
  std::atomic<bool> told_ = false;
  std::atomic<std::thread::id> last_thread_;
  std::atomic<Stream> last_stream_ = nullptr;
  std::atomic<int64_t> making_nanos_ = 0;
  std::atomic<int64_t> hurry_until_ = INT64_MAX;
  mutable Mutex failure_mutex_ ABSL_ACQUIRED_AFTER(call_mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(failure_mutex_);
  const CommunicatorSpec spec_;
  std::shared_ptr<const std::atomic<int>> cut_short_by_;
};

using Communicators = List<Communicator>;

}  // namespace cohort::internal
