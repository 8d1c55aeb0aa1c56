#pragma once

#include "pg/lifecycle/multicast_budget.h"
#include "pg/lifecycle/splits.h"

namespace cohort::gpu {
class ScopedNvlsOff;
}

namespace cohort::internal {

// The ballot of a call's first vote: the call, and the backend's settings that ranks must share.
Ballot OpeningBallot(const Call& call);

// Adds what the members of a further group must agree on.
void RequireGroupSettings(const std::string& lane, const CommunicatorSpec& spec, Ballot& ballot);
// Of those settings, the name and the id, for a vote on many groups at once.
uint64_t DigestOfGroup(const std::string& lane, const CommunicatorSpec& spec);

// What one call makes on this rank.
struct Batch {
  SharedList list;
  // The same on all members, and true if any of them may have one on the host backend.
  bool any_on_host = false;
  Splits splits = {};  // They must cover the list's children.
};

// Makes communicators, on all of a rendezvous's members or on none. Lists must be in an order that
// all members share.
class CommunicatorFactory {
 public:
  // The references must outlive it.
  CommunicatorFactory(GroupTable& table, MulticastBudget& budget, Releaser& releaser,
                      const Options& options)
      : table_(table), budget_(budget), releaser_(releaser), options_(options) {}

  // NCCL spins while it waits for peers, so creations beyond this rank's share of the cores only
  // take time from those that could go on.
  void set_cores(int cores) { cores_ = cores; }

  // Makes their communicators, and ends with the vote that commits. If there are splits, a failure
  // aborts the families.
  absl::Status Make(Call& call, const RendezvousPtr& rendezvous, const Batch& batch);
  // Reserves slots for new ones, and makes those that are not lazy. After a failure, those that no
  // group needs are gone, and this rank has left the `farewells` of what was to be made.
  absl::Status Establish(Call& call, const RendezvousPtr& rendezvous, Batch fresh,
                         const RendezvousList& farewells, int keep_free = 0);
  // Make, for lazy ones, which take over idle communicators if they can. Those of deferred groups
  // first get their slots and their farewell; `any_unsettled` tells whether any member has one.
  absl::Status MakeLazy(Call& call, const RendezvousPtr& rendezvous, Batch batch,
                        bool any_unsettled);
  // Makes a lazy or one-member group's communicator, with its members alone, in a kFirstUse call.
  absl::StatusOr<std::shared_ptr<Communicator>> MakeOnFirstUse(Call& call, const GroupState& group);
  // Wraps the caller's communicator that the spec names. After a failure, `shared` is gone.
  absl::Status Adopt(Call& call, const std::shared_ptr<SharedCommunicator>& shared);

  // Go on to a vote with the result.
  static absl::Status Connect(Call& call, const Communicators& all);

 private:
  // Enrols one that is yet to be created.
  std::shared_ptr<Communicator> Enrol(Call& call,
                                      const std::shared_ptr<SharedCommunicator>& shared);
  absl::Status CreateByIds(Call& call, Rendezvous& rendezvous, const SharedList& list,
                           const Communicators& all,
                           std::unique_ptr<gpu::ScopedNvlsOff>& off) const;
  absl::StatusOr<Communicators> CreateJointly(Call& call, const RendezvousPtr& rendezvous,
                                              const SharedList& list, absl::Status& status);
  // Whether idle communicators have gone, to give room to a creation that failed for `verdict`.
  bool MadeRoom(Call& call, const RendezvousPtr& rendezvous, const absl::Status& verdict);
  // Removes from the list those that take one over. Gives whether any member has some left.
  absl::StatusOr<bool> TakeOverIdle(Call& call, const RendezvousPtr& rendezvous, SharedList& lazy);

  GroupTable& table_;
  MulticastBudget& budget_;
  Releaser& releaser_;
  const Options& options_;
  int cores_ = 1;
};

}  // namespace cohort::internal
