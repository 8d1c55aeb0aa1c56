// The ledger's bookkeeping entries. An arrow reads "needs":
//
//   attachment -> group -> shared communicator <- communicator
//                 group -> scope                           (a layout's)
//                 group <- scope                           (a further group's)
//                          shared communicator <- scope    (once it has been idle, a parent's, and
//                                                           a deferred group's once it is used)
//                          shared communicator -> its parent, in a warm lane
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "base/hot_path.h"
#include "base/process.h"
#include "base/turn.h"
#include "pg/backend/backend.h"
#include "pg/coordination/rendezvous.h"
#include "pg/registry.h"
#include "topology/layout.h"

namespace cohort {
namespace internal {

// What the groups that share a communicator point to. It outlasts the communicator, which is absent
// while it is lazy or released by Suspend, and until a one-member group is asked for its handle.
// What is not guarded or atomic is for whoever has the registry's turn.
class SharedCommunicator : public Resource {
 public:
  enum class Sleep { kAwake, kUnmade, kSuspended, kReleased };
  // A deferred group is named without a message. Its members settle the rest at its first use.
  enum class Deferral { kNone, kUnsettled, kSettled };

  SharedCommunicator(CommunicatorSpec spec, std::shared_ptr<CollectiveBackend> backend,
                     std::shared_ptr<SharedCommunicator> parent)
      : Resource({}, "", spec.name, spec.site),
        spec_(std::move(spec)),
        parent_(std::move(parent)),
        on_gpu_(backend->device() != nullptr),
        backend_(std::move(backend)) {}

  const CommunicatorSpec& spec() const { return spec_; }
  bool alone() const { return spec_.members.size() == 1; }
  bool on_gpu() const { return on_gpu_; }
  // What its communicator is split from, or null. A split cannot turn NVLS off on every NCCL.
  SharedCommunicator* parent() const { return multicast_.denied ? nullptr : parent_.get(); }
  bool in_family() const { return spec_.is_parent || parent() != nullptr; }

  std::shared_ptr<Communicator> communicator() const {
    const MutexLock lock(mutex_);
    return communicator_ && communicator_->phase() != Phase::kGone ? communicator_ : nullptr;
  }
  void set_communicator(std::shared_ptr<Communicator> communicator) {
    const MutexLock lock(mutex_);
    communicator_ = std::move(communicator);
    communicator_->set_idle(idle());
  }
  // Whether it has a communicator that has failed.
  bool failed() const {
    const std::shared_ptr<Communicator> made = communicator();
    return made != nullptr && !made->failure().ok();
  }
  // Null once released, so that a stale handle keeps nothing of the device.
  std::shared_ptr<CollectiveBackend> backend() const {
    const MutexLock lock(mutex_);
    return backend_;
  }
  absl::Status Release(bool /*forced*/) override {
    const MutexLock lock(mutex_);
    communicator_.reset();
    backend_.reset();
    return absl::OkStatus();
  }

  // Its own stream, which `make` is asked for the first time.
  absl::StatusOr<Stream> stream(absl::FunctionRef<absl::StatusOr<Stream>()> make) {
    const MutexLock lock(stream_mutex_);
    if (stream_ != nullptr) return stream_;
    absl::StatusOr<Stream> made = make();
    stream_ = made.value_or(nullptr);
    return made;
  }
  // For when that stream's entry has been claimed.
  void forget_stream() {
    const MutexLock lock(stream_mutex_);
    stream_ = nullptr;
  }

  // Of threads that find it lazy at once, the one that has this makes the communicator.
  Turn& first_use() { return first_use_; }

  bool awake() const { return sleep_ == Sleep::kAwake; }
  Sleep sleep() const { return sleep_; }
  void set_sleep(Sleep sleep) { sleep_ = sleep; }

  bool binds_multicast() const { return binds_multicast_; }
  const MulticastPlan& multicast() const { return multicast_; }
  void set_multicast(const MulticastPlan& plan) {
    multicast_ = plan;
    binds_multicast_ = plan.binds;
  }

  Deferral deferral() const { return deferral_; }
  void set_deferral(Deferral deferral) { deferral_ = deferral; }

  // Whether it has been kept for a later group.
  bool idle() const { return idle_since_ != 0; }
  // Higher for those that fell idle later.
  int64_t idle_since() const { return idle_since_; }

  const std::string& lane() const { return lane_; }
  // The number of the latest layout that used it; 0 if none did.
  int64_t last_layout() const { return last_layout_; }
  bool exclusive() const { return lane_.empty() && last_layout_ == 0; }

 private:
  friend class GroupTable;

  const CommunicatorSpec spec_;
  const std::shared_ptr<SharedCommunicator> parent_;
  const bool on_gpu_;
  std::atomic<Sleep> sleep_ = Sleep::kAwake;
  std::atomic<bool> binds_multicast_ = false;
  mutable Mutex mutex_;
  std::shared_ptr<Communicator> communicator_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<CollectiveBackend> backend_ ABSL_GUARDED_BY(mutex_);
  Mutex stream_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  Stream stream_ ABSL_GUARDED_BY(stream_mutex_) = nullptr;  // A ledger entry owns it.
  Turn first_use_;
  MulticastPlan multicast_;
  Deferral deferral_ = Deferral::kNone;
  int64_t idle_since_ = 0;
  std::string lane_;
  int64_t last_layout_ = 0;
};

// What one collective call made, and its farewell: the rendezvous at which the members will release
// it.
class Scope : public Resource {
 public:
  explicit Scope(std::shared_ptr<Rendezvous> farewell, std::optional<Layout> layout = std::nullopt)
      : Resource({}, "", "scope", ""), farewell(std::move(farewell)), layout(std::move(layout)) {}

  const std::shared_ptr<Rendezvous> farewell;
  const std::optional<Layout> layout;
};

}  // namespace internal

// The way between public handles and what is behind them.
struct Handles {
  using GroupState = Group::State;
  using AttachmentState = Attachment::State;
  using Owner = Registry::Impl;

  static Group Of(std::shared_ptr<GroupState> state) { return Group(std::move(state)); }
  static const AttachmentState* StateOf(const Attachment& handle) { return handle.state_.get(); }
};

class Group::State : public internal::Resource {
 public:
  enum Origin { kLayout, kFurther, kDefault, kBorrowed };

  State(std::weak_ptr<Handles::Owner> owner, Origin origin, std::string name, std::string site,
        std::shared_ptr<internal::SharedCommunicator> shared, int64_t namesake,
        std::shared_ptr<internal::Fence> fence)
      : Resource({}, "group", std::move(name), std::move(site)),
        owner(std::move(owner)),
        origin(origin),
        shared(std::move(shared)),
        fence(std::move(fence)),
        namesake(namesake) {}

  bool names_others() const override { return true; }
  const Members& members() const { return shared->spec().members; }
  // OK while the group takes work.
  absl::Status Awake() const { return !live() || shared->awake() ? Usable() : Asleep(); }
  absl::Duration collective_deadline() const {
    const int64_t nanos = deadline_nanos;
    return nanos != 0 ? absl::Nanoseconds(nanos) : shared->spec().collective_deadline;
  }

  const std::weak_ptr<Handles::Owner> owner;
  const Origin origin;
  const int fork_depth = internal::ForkDepth();
  const std::shared_ptr<internal::SharedCommunicator> shared;
  const std::shared_ptr<internal::Fence> fence;  // Null unless faults are contained.
  // Alike on all members, it tells live groups of one name and the same members apart.
  const int64_t namesake;
  std::atomic<int64_t> deadline_nanos = 0;  // Of its collectives; 0 means the registry's.

 private:
  COHORT_COLD absl::Status Asleep() const {
    return absl::FailedPreconditionError("group \"" + name() + "\" is asleep; call Resume");
  }
};

namespace internal {

using GroupState = Handles::GroupState;
using GroupStates = List<GroupState>;
using SharedList = List<SharedCommunicator>;

}  // namespace internal
}  // namespace cohort
