#pragma once

#include <memory>
#include <string>

#include "pg/coordination/membership.h"
#include "pg/ledger/ledger.h"
#include "pg/lifecycle/entries.h"
#include "topology/plan.h"

namespace cohort::internal {

// The ledger's groups, shared communicators and scopes, by type and by what they are looked up by.
// It keeps no list of its own, and also knows which ranks are active. The first block of methods is
// thread-safe; the rest are for whoever has the turn.
class GroupTable {
 public:
  // The references must outlive it. `size` is 0 for a joiner. Its groups' work passes `fence`.
  GroupTable(Ledger& ledger, const Backends& backends, const Options& options, int rank, int size,
             std::shared_ptr<Fence> fence = nullptr);
  // What its groups' handles make their calls on. Set it before any group is added.
  void set_owner(std::weak_ptr<Handles::Owner> owner) { owner_ = std::move(owner); }

  GroupStates groups() const { return ledger_.Live<GroupState>(); }
  // By a layout's kind, with its fallbacks, or by name; of several, the newest.
  absl::StatusOr<Group> Find(std::string_view kind_or_name) const;
  // The default group of those ranks, or of the active ones. Null if there is none.
  std::shared_ptr<GroupState> Default(const Members& ranks) const;
  std::shared_ptr<GroupState> Default() const { return Default(active()); }
  // The scope of the live layout, or null.
  std::shared_ptr<Scope> layout() const;
  // That layout's mesh, over the active ranks.
  absl::StatusOr<Mesh> LiveMesh() const;
  // What "all ranks" means.
  Members active() const;
  View view() const;
  // The ranks of an Initialize that names none.
  View home() const;
  // One more than the highest rank that there has been.
  int size() const { return size_; }

  // Call PublishView after anything that may have committed a view.
  Membership& membership() { return membership_; }
  void PublishView();
  // The same after a change of ranks, which also moves home.
  void PublishChange(int size);
  // Makes a vote fail if the ranks' live layouts differ, as when one has aborted.
  Ballot WithLiveLayout(Ballot ballot) const;

  // Enrols one that holds no communicator yet. The registry must have its backend.
  std::shared_ptr<SharedCommunicator> AddShared(
      CommunicatorSpec spec, std::string lane,
      const std::shared_ptr<SharedCommunicator>& parent = nullptr);
  // One that a new group in that lane could share, or null.
  std::shared_ptr<SharedCommunicator> FindShareable(const CommunicatorSpec& wanted,
                                                    const std::string& lane,
                                                    bool deferred_only) const;
  SharedList shared() const { return ledger_.Live<SharedCommunicator>(); }
  // Those whose members are all active, in the order of SortAlike.
  SharedList SharedAmongActive() const;
  GroupStates GroupsOf(const SharedCommunicator& shared) const;
  // Those of warm lanes.
  SharedList parents() const;

  SharedList idle() const;
  // Those whose members are all among `ranks`, in the order of SortAlike.
  SharedList IdleAmong(const Members& ranks) const;
  // A sound one that a new group in that lane could take over, and that is not `spoken_for`.
  std::shared_ptr<SharedCommunicator> FindIdle(const CommunicatorSpec& wanted,
                                               const std::string& lane,
                                               const SharedList& spoken_for = {}) const;
  // Each gets a farewell of its own, from a rendezvous that its members attend. They must vote
  // again before any of them can release it.
  void MakeIdle(const SharedList& list,
                absl::FunctionRef<const Rendezvous&(const Members&)> rendezvous_of);
  // Makes it one that a group in that lane is about to get, or that is about to be released.
  void EndIdleness(SharedCommunicator& shared, std::string lane = "");

  // The highest namesake among the live groups of that name and those members, or 0.
  int64_t LastNamesake(std::string_view name, const Members& members) const;
  // A group outside the layout. `farewell` is null if its release needs no rendezvous of its own.
  absl::StatusOr<Group> AddGroup(GroupState::Origin origin, std::string name, const Site& site,
                                 const std::shared_ptr<SharedCommunicator>& shared,
                                 int64_t namesake, std::shared_ptr<Rendezvous> farewell);
  // `shared` has one for each of the plan's communicators.
  absl::Status AddLayout(Layout layout, const Plan& plan, const SharedList& shared,
                         const Site& site, std::shared_ptr<Rendezvous> farewell);

  // Claims the roots, all that hangs on them, and the shared communicators that are unused by that:
  // without a group, and neither idle nor parents.
  Resources Claim(const Resources& roots);
  // The same, and also every other one that is unused, unless it is `kept`.
  Resources ClaimWithUnused(const Resources& roots, const SharedList& kept = {});
  // What must be aborted along with `claimed`. If that has any part of a family: all parents, their
  // children, and the layout.
  Resources ClaimFamilies(const Resources& claimed);
  // The layout and the further groups.
  Resources GroupsEndedByDestroy() const;

 private:
  uint64_t LaneKey(const Members& members, const std::string& lane) const;
  Resources ClaimIfUnused(const SharedList& candidates);

  Ledger& ledger_;
  const Backends& backends_;
  const Options& options_;
  const int rank_;
  const std::shared_ptr<Fence> fence_;
  std::atomic<int> size_;
  std::weak_ptr<Handles::Owner> owner_;
  Membership membership_;
  int64_t layouts_made_ = 0;
  int64_t idlings_ = 0;
  mutable Mutex mutex_;
  View active_ ABSL_GUARDED_BY(mutex_);
  View home_ ABSL_GUARDED_BY(mutex_);
};

// Puts shared communicators of any origin into an order that all ranks share.
void SortAlike(SharedList& list);

// Of those left from earlier groups, the first that can serve a new one in that lane, or null. One
// of the same name goes before the others, since it is connected for that group's kind of traffic.
std::shared_ptr<SharedCommunicator> BestToTakeOver(const SharedList& left,
                                                   const CommunicatorSpec& wanted,
                                                   const std::string& lane);

}  // namespace cohort::internal
