#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pg/attachment.h"
#include "pg/bootstrap.h"
#include "pg/group.h"
#include "pg/options.h"
#include "pg/report.h"
#include "topology/config.h"
#include "topology/members.h"
#include "topology/mesh.h"

namespace cohort {

// Gives the lifecycle calls that this thread makes while it lives, on any registry, one deadline
// between them in place of Options::deadline: `timeout` from now. A call that begins after that
// fails, or tears down by force. Inside another, the earlier of the two holds.
class ScopedDeadline {
 public:
  explicit ScopedDeadline(absl::Duration timeout);
  ~ScopedDeadline();
  ScopedDeadline(const ScopedDeadline&) = delete;
  ScopedDeadline& operator=(const ScopedDeadline&) = delete;

  // What is left of this thread's, if it has one. Pass it on to a thread that calls in its place.
  static std::optional<absl::Duration> Left();

 private:
  int64_t outer_began_;
  std::optional<absl::Duration> outer_timeout_;
};

// Owns a rank's process groups and all that hangs on them. A process can have several.
//
// Every method is safe on any thread. Lifecycle calls, which are all that are not const, take
// turns, and Abort interrupts them. They are refused inside its release callbacks and, but for
// Abort, during a graph capture. Each returns by Options::deadline or its ScopedDeadline, plus at
// most 2 s, whatever other ranks do. The exceptions are StandBy and one that pg/mpi.h gives.
//
// A collective call must be made by all the ranks that it names, and ranks must make the calls that
// they share in one order. One that makes something does so on all of them or on none, and all get
// the first cause of a failure with its rank.
class Registry {
 public:
  struct Info {
    int rank = 0;
    int size = 0;  // The ranks that Create met. Those that join later have higher numbers.
    Backend backend = Backend::kHost;  // Never kAuto.
    std::string backend_reason;        // Why kAuto took the host backend.
    int device = -1;                   // This and the rest are for the NCCL backend.
    std::string device_name;
    std::string nccl_version;
    absl::Status nvls;  // OK if NVLS works on every rank; otherwise why not.
  };

  // What this rank has spent on the bootstrap.
  struct Traffic {
    int64_t rounds = 0;
    int64_t messages = 0;  // Sent and received.
    int64_t bytes = 0;
  };

  // What Recover, Admit or StandBy has done.
  struct Change {
    // Whether the layout was made again. If so, find its groups again.
    bool rebuilt = false;
    std::optional<int> place;  // This rank's. Without one, call StandBy, unless that gave this.
    std::vector<int> places;   // The layout's rank i is places[i].
    Members spares;
    Members lost;                 // These two had a place before. The first went without a word,
    Members left;                 // and the second called Leave.
    Members entered;              // These had none before.
    absl::Duration silence = {};  // From the last sign of life of `lost` until the return.
    Report report;
  };

  enum SuspendMode {
    // NCCL's own suspend, from 2.29.7. Multicast slots stay bound.
    kKeepCommunicators,
    // Destroys the communicators, and Resume makes them again behind the same handles. Works on any
    // NCCL, but not for a communicator with a raw handle, a graph, a buffer or a window.
    kReleaseCommunicators,
  };

  // Collective over the bootstrap's ranks. With a JoinBootstrap, it returns once they have admitted
  // this process as a spare. Each of Options::spares also tries NCCL by itself, and can fail alone.
  static absl::StatusOr<std::unique_ptr<Registry>> Create(std::unique_ptr<Bootstrap> bootstrap,
                                                          Options options = {});

  // Destroy, and the default group too. While an exception unwinds it aborts instead. After the
  // process has begun to exit, and in a forked child, it touches nothing.
  ~Registry();
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;

  const Info& info() const;
  Traffic traffic() const;

  // Making groups.

  // Makes every group of a layout. Collective over all ranks but the spares.
  absl::Status Initialize(const LayoutConfig& layout,
                          const Site& site = std::source_location::current());
  // The same over some ranks alone, such as the survivors of a failure: the layout's rank i is
  // ranks[i]. From then on, "all ranks" in calls other than Initialize means these.
  absl::Status Initialize(const LayoutConfig& layout, const Members& ranks,
                          const Site& site = std::source_location::current());

  // Changes to another layout and keeps the communicators that it can use. The old layout's handles
  // go stale and their attachments are released; further groups stay. If the ranks disagree or the
  // layout is rejected, the old one stays; after any later failure there is none. Collective over
  // all ranks.
  absl::StatusOr<Report> Reconfigure(const LayoutConfig& layout,
                                     const Site& site = std::source_location::current());

  // Makes a further group, with or without a layout. Its members are sorted, unless the spec says
  // to keep their order. Collective over the members alone.
  absl::StatusOr<Group> NewGroup(absl::Span<const int> members, const GroupSpec& spec = {},
                                 const Site& site = std::source_location::current());

  // Makes many in one set of rounds, and gives those that this rank is in, in the list's order.
  // Collective over all ranks that the list names, which all pass the same list.
  absl::StatusOr<std::vector<Group>> NewGroups(absl::Span<const GroupRequest> requests,
                                               const Site& site = std::source_location::current());

  // Makes a further group of those members of `parent` that give the same color, in the order of
  // their keys, and then of their ranks in `parent`. A negative color gives none. The new group
  // does not depend on `parent`, and is never deferred. Collective over `parent`, with one spec.
  absl::StatusOr<std::optional<Group>> Split(const Group& parent, int color, int key,
                                             const GroupSpec& spec = {},
                                             const Site& site = std::source_location::current());

  // The group of all ranks, which Destroy spares. Collective when it has to be made. If it has
  // failed or been aborted on any rank, the next Initialize or Reconfigure aborts it on the rest.
  absl::StatusOr<Group> Default(const Site& site = std::source_location::current());

  // Wraps a communicator of the caller's, whose ranks are `members` in ascending order. Cohort
  // never destroys or aborts it. The handle lasts until Release, Abort or the registry's end.
  // Local.
  absl::StatusOr<Group> Borrow(NativeCommunicator communicator, absl::Span<const int> members,
                               std::string name,
                               const Site& site = std::source_location::current());
  absl::StatusOr<Group> Borrow(ncclComm* communicator, absl::Span<const int> members,
                               std::string name,
                               const Site& site = std::source_location::current());
  // The same for one whose rank i is members[i].
  absl::StatusOr<Group> BorrowInOrder(NativeCommunicator communicator,
                                      absl::Span<const int> members, std::string name,
                                      const Site& site = std::source_location::current());

  // Makes every communicator that is still lazy, and connects and binds all that collectives of any
  // size will need, as a capture requires.
  // Collective over all ranks.
  absl::Status WarmUp();

  // Finding groups.

  // By a layout's kind, with its fallbacks, or by name; of several, the newest.
  absl::StatusOr<Group> Find(std::string_view kind_or_name) const;
  // The oldest group on the registry's backend with just these members.
  absl::StatusOr<Group> Find(const Members& members) const;
  // All live groups, in the order of their making.
  std::vector<Group> groups() const;
  // The live layout's mesh, or the dense grid of Megatron's sizes, in this registry's ranks. It is
  // refused if places() does not ascend.
  absl::StatusOr<Mesh> mesh() const;
  // All ranks, by their place in a layout. They ascend until a spare takes another's place.
  std::vector<int> places() const;

  // Attaching. What is attached is released once, newest first, before the first of its groups.

  // Takes ownership of a CUDA graph and its executable; either may be null. Local. After an error
  // they remain the caller's.
  absl::StatusOr<Attachment> AttachGraph(absl::Span<const Group> groups, CUgraph_st* graph,
                                         CUgraphExec_st* executable, std::string name = "graph",
                                         const Site& site = std::source_location::current());
  // `release` may find and use the groups, unless they are asleep or still lazy. It runs on a
  // thread of Cohort's, with the device current, unless MPI's thread level keeps it on the
  // caller's. Local.
  absl::StatusOr<Attachment> AttachCallback(absl::Span<const Group> groups,
                                            std::function<absl::Status()> release,
                                            std::string name = "callback",
                                            const Site& site = std::source_location::current());
  // ncclCommRegister on each group's communicator. The memory stays the caller's. Local, but all
  // members of a collective must pass buffers that they have registered, and so far used, alike.
  // Where NVLS may run and registering could hang or leak, as under contain_faults, it succeeds
  // without registering, and the attachment's report line says why.
  absl::StatusOr<Attachment> RegisterBuffer(absl::Span<const Group> groups, void* buffer,
                                            size_t bytes,
                                            const Site& site = std::source_location::current());
  // A symmetric NCCL window on each. Among NVLink peers the memory must come from
  // AllocateSymmetric, ncclMemAlloc or cuMemCreate, at a multiple of 4,096 bytes. Collective over
  // the groups. If NCCL fails to make one, some members may be left inside it, so everything is
  // aborted.
  absl::StatusOr<Attachment> RegisterWindow(absl::Span<const Group> groups, void* buffer,
                                            size_t bytes,
                                            const Site& site = std::source_location::current());
  // Collective over the group. It is freed after the group's communicator.
  absl::StatusOr<SymmetricBuffer> AllocateSymmetric(
      const Group& group, size_t bytes, const Site& site = std::source_location::current());
  // A pool of at most `capacity` bytes, which the next Destroy drains and frees. Local.
  absl::StatusOr<Staging> NewStaging(size_t capacity,
                                     const Site& site = std::source_location::current());

  // Tearing down. These carry on past errors, and can be repeated.

  // Releases the layout, further groups, their attachments and idle communicators; it spares the
  // default group, borrowed ones and warm parents. Collective over the members of what it releases.
  // It turns into an abort if a communicator has failed, a peer has aborted, or the deadline
  // passes.
  Report Destroy();
  // Returns once nothing can use the groups, and leaves NCCL's slow last step to a thread.
  std::shared_future<Report> DestroyInBackground();
  // Releases further, default or borrowed groups together. Collective over their members.
  Report Release(absl::Span<const Group> groups);
  // To Release what DestroyInBackground is to Destroy. Peers may call either.
  std::shared_future<Report> ReleaseInBackground(absl::Span<const Group> groups);
  // Local.
  Report Release(const Attachment& attachment);
  // These are Destroy and Release, but leave up to Options::keep_idle sound communicators idle. A
  // later group of the same members and options takes one over. Peers must recycle too.
  Report Recycle();
  Report Recycle(absl::Span<const Group> groups);
  std::shared_future<Report> RecycleInBackground();
  std::shared_future<Report> RecycleInBackground(absl::Span<const Group> groups);
  // Ends everything, the default group too, without waiting for peers or queued work. Threads that
  // are inside a call return with an error. Local; peers' Destroy then aborts at once.
  Report Abort(std::string_view reason = "Abort was called");
  // The same for some groups, those that share with them, and any whose work may be queued behind
  // theirs. Local.
  Report AbortGroups(absl::Span<const Group> groups,
                     std::string_view reason = "AbortGroups was called");

  // Changing the ranks; see docs/recovery.md. The first four are collective with one another, over
  // all ranks that are left. No other thread may use a group meanwhile.

  // Goes on without the ranks that are lost. It gives their places to spares, aborts what cannot be
  // trusted, and makes the layout again around the communicators that are sound. Without enough
  // spares it fails, and AbsentRanks tells who is lost: then give a smaller `layout`. One without
  // a `world` takes all ranks that there are, spares included.
  absl::StatusOr<Change> Recover(const std::optional<LayoutConfig>& layout = std::nullopt,
                                 const Site& site = std::source_location::current());
  // The same for a job that may be healthy, which also takes on as spares those that wait to join.
  // Without a layout and with nothing to change, it is one round and touches no group.
  absl::StatusOr<Change> Admit(const std::optional<LayoutConfig>& layout = std::nullopt,
                               const Site& site = std::source_location::current());
  // In place of Admit: gives up this rank's place and its groups in good order, for good.
  absl::StatusOr<Report> Leave();
  // For a rank without a place. Returns when it has one, with the layout made, or without one when
  // the job has ended. Only a ScopedDeadline bounds the wait for that.
  absl::StatusOr<Change> StandBy(const Site& site = std::source_location::current());

  // Meets all ranks on the bootstrap alone. After a timeout, AbsentRanks tells who is lost.
  absl::Status RollCall();
  // Aborts every group that holds a lost rank, and makes one like `group`, which may be stale, of
  // its other members. Collective over those alone.
  absl::StatusOr<Group> Shrink(const Group& group, const Members& lost,
                               const Site& site = std::source_location::current());

  // Sleeping. Both are collective over all ranks.

  // Gives back the GPU memory of the named groups, or of all, and of any that share with them. They
  // refuse work until Resume. The report lists what was released and what is still held.
  absl::StatusOr<Report> Suspend(SuspendMode mode, absl::Span<const std::string> names = {});
  absl::Status Resume();

  // Looking inside.

  // Everything that the ledger holds now.
  Report Inventory() const;
  // Recent lifecycle calls and collectives as JSON, for cohort-doctor --explain.
  std::string Dump() const;
  // Recent lifecycle phases as a Chrome trace, which Perfetto opens.
  std::string Trace() const;

 private:
  class Impl;
  friend struct Handles;

  explicit Registry(std::shared_ptr<Impl> impl);

  std::shared_ptr<Impl> impl_;
};

}  // namespace cohort
