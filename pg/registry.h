#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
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

namespace cohort {

// Owns a rank's process groups and all that hangs on them. A process can have several.
//
// Every method is safe on any thread. Lifecycle calls, which are all that are not const, take
// turns, and Abort interrupts them. They are refused inside its release callbacks and, but for
// Abort, during a graph capture. Each returns by Options::deadline, plus at most 2 s, whatever
// other ranks do; pg/mpi.h gives the one exception.
//
// A collective call must be made by all the ranks that it names, and ranks must make the calls that
// they share in one order. One that makes something does so on all of them or on none, and all get
// the first cause of a failure with its rank.
class Registry {
 public:
  struct Info {
    int rank = 0;
    int size = 0;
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

  enum SuspendMode {
    // NCCL's own suspend, from 2.29.7. Multicast slots stay bound.
    kKeepCommunicators,
    // Destroys the communicators, and Resume makes them again behind the same handles. Works on any
    // NCCL, but not for a communicator with a raw handle, a graph, a buffer or a window.
    kReleaseCommunicators,
  };

  // Collective over the bootstrap's ranks.
  static absl::StatusOr<std::unique_ptr<Registry>> Create(std::unique_ptr<Bootstrap> bootstrap,
                                                          Options options = {});

  // Destroy, and the default group too. While an exception unwinds it aborts instead. After the
  // process has begun to exit, and in a forked child, it touches nothing.
  ~Registry();

  const Info& info() const;
  Traffic traffic() const;

  // Making groups.

  // Makes every group of a layout. Collective over all ranks.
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

  // Makes a further group, with or without a layout. Collective over the members alone.
  absl::StatusOr<Group> NewGroup(absl::Span<const int> members, const GroupSpec& spec = {},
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

  // Makes and connects every communicator that is still lazy or unconnected, as a capture needs.
  // Collective over all ranks.
  absl::Status WarmUp();

  // Finding groups.

  // By a layout's kind, with its fallbacks, or by name; of several, the newest.
  absl::StatusOr<Group> Find(std::string_view kind_or_name) const;
  // The oldest group on the registry's backend with just these members.
  absl::StatusOr<Group> Find(const Members& members) const;
  // All live groups, in the order of their making.
  std::vector<Group> groups() const;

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
  // ncclCommRegister on each group's communicator. The memory stays the caller's. Local.
  absl::StatusOr<Attachment> RegisterBuffer(absl::Span<const Group> groups, void* buffer,
                                            size_t bytes,
                                            const Site& site = std::source_location::current());
  // A symmetric NCCL window on each. Collective over the groups. If NCCL fails to make one, some
  // members may be left inside it, so everything is aborted.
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

  // Releases the layout, further groups and their attachments; it spares the default group and
  // borrowed ones. Collective over the members of what it releases. It turns into an abort if a
  // communicator has failed, a peer has aborted, or the deadline passes.
  Report Destroy();
  // Returns once nothing can use the groups, and leaves NCCL's slow last step to a thread.
  std::shared_future<Report> DestroyInBackground();
  // Releases further, default or borrowed groups together. Collective over their members.
  Report Release(absl::Span<const Group> groups);
  // Local.
  Report Release(const Attachment& attachment);
  // Ends everything, the default group too, without waiting for peers or queued work. Threads that
  // are inside a call return with an error. Local; peers' Destroy then aborts at once.
  Report Abort(std::string_view reason = "Abort was called");

  // Recovering.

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

  explicit Registry(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace cohort
