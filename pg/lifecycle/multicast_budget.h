#pragma once

#include <set>
#include <string>
#include <vector>

#include "nvls/share.h"
#include "pg/lifecycle/releaser.h"

namespace cohort::internal {

// Shares out the multicast slots of each NVLink domain, by the arithmetic of nvls/share.h. What is
// granted becomes a lease in the ledger, which ends with its holder. It does nothing until Open.
class MulticastBudget {
 public:
  struct Request {
    std::string name;  // Requests of one name, on all ranks, are granted or denied together.
    Members members;
    int slots = 0;  // In this domain.
    int priority = 0;
  };
  // The names that any domain asked slots for.
  struct Verdict {
    std::set<std::string> granted;
    std::set<std::string> denied;
  };

  // The references must outlive it.
  MulticastBudget(Ledger& ledger, const GroupTable& table, Releaser& releaser,
                  const NvlsOptions& options, int rank)
      : ledger_(ledger), table_(table), releaser_(releaser), options_(options), rank_(rank) {}

  // Gives it the ranks of this one's node and NVLink domain, and whether NVLS works on all ranks.
  void Open(Members node, Members domain, bool usable);
  bool usable() const { return usable_; }
  // How many of the members are in this rank's NVLink domain.
  int LocalMembers(const Members& members) const;

  // Decides, alike on all of the rendezvous's members, which requests get their slots and leave
  // `keep_free`. Without `may_deny`, all must fit. Idle communicators among the members
  // yield before any is denied. It ends with a vote, if NVLS works at all. Lease
  // what was granted straight after.
  absl::StatusOr<Verdict> Reserve(Call& call, const RendezvousPtr& rendezvous,
                                  const std::vector<Request>& requests, int keep_free,
                                  bool may_deny);
  // Reserves and leases for new shared communicators, and gives each its multicast plan.
  absl::Status Grant(Call& call, const RendezvousPtr& rendezvous, const SharedList& fresh,
                     int keep_free);
  // Whether a creation that has failed `tries` times to bind should be tried again, perhaps without
  // NVLS. It rests on the shared verdict alone, so that all members decide alike.
  bool PrepareRetry(Call& call, const SharedList& failed, const absl::Status& verdict, int tries);

  // What NCCL may take for a further use of a communicator.
  SlotLease LeaseFor(const SharedCommunicator& shared, CollectiveBackend::SlotUse use) const;
  // This rank's fraction of what a communicator would take.
  double Fraction(const CollectiveBackend& backend, const Members& members) const;
  // The same of what one holds.
  double Fraction(const SharedCommunicator& shared) const;
  // This rank's even share of the budget.
  double EvenShare() const { return share_.Even(); }
  // What this rank may still take without asking anyone, if the domain is to keep `keep_free`.
  double Room(int keep_free = 0) const;

  // Adds who holds slots on this rank. Thread-safe.
  absl::Status WithHolders(const absl::Status& status) const;

 private:
  absl::StatusOr<nvls::Pool> GatherPool(Call& call, Rendezvous& rendezvous, const Members& mates,
                                        const std::vector<Request>& requests) const;
  absl::Status Probe(Call& call, const nvls::Pool& pool, Ballot& ballot);
  absl::StatusOr<std::set<std::string>> Decide(const Ballot& all, bool fits, bool may_deny) const;

  Ledger& ledger_;
  const GroupTable& table_;
  Releaser& releaser_;
  const NvlsOptions& options_;
  const int rank_;
  bool usable_ = false;
  Members node_;
  Members domain_;
  nvls::Share share_;
};

}  // namespace cohort::internal
