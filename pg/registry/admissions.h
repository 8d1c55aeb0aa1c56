// What ranks must have in common, and must know of one another, to be in one job.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pg/lifecycle/multicast_budget.h"

namespace cohort::internal {

// Adds the settings that all ranks must share, joiners included.
void RequireOptions(const Options& options, Ballot& ballot);

// For each of `names`, those of the members that give the same. Each rank reads a few bytes from
// every other, and keeps only its neighbours.
absl::StatusOr<std::vector<Members>> FindAlike(Call& call, Rendezvous& rendezvous, const char* tag,
                                               const Members& members,
                                               const std::vector<std::string>& names);

// Where a rank runs.
struct Whereabouts {
  std::string node;    // What NCCL takes for one host.
  std::string domain;  // Of NVLink.
  std::string gpu;
  bool may_share_gpu = false;
};

// Both sides of a join. For whoever has the turn.
class Admissions {
 public:
  // The references must outlive it.
  Admissions(std::shared_ptr<Mailbox> mailbox, MulticastBudget& budget, const Options& options,
             Registry::Info& info)
      : mailbox_(std::move(mailbox)), budget_(budget), options_(options), info_(info) {}

  // At the start. This rank knows where the `known` are.
  void Settle(Whereabouts mine, Members known);
  // For a rank whose NVLink fabric spans nodes.
  void NoteFabric() { on_fabric_ = true; }
  void OpenDoor(Instant until);

  void AskToJoin(const Call& call) const;
  // Refuses the requests that do not fit, and gives the ranks of all others that are still to be
  // admitted.
  std::vector<int> Applicants(const Call& call);

  bool SeesStrangers() const;
  // Finds this rank's neighbours again. A joiner that cannot stay is dismissed, and gets the error.
  absl::Status Introduce(Call& call, const RendezvousPtr& rendezvous);

 private:
  Ballot Settings(const Call& call) const;
  absl::Status Judge(const Call& call, const Transport::Knock& knock) const;

  const std::shared_ptr<Mailbox> mailbox_;
  MulticastBudget& budget_;
  const Options& options_;
  Registry::Info& info_;
  Whereabouts mine_;
  Members known_;
  bool on_fabric_ = false;
  std::vector<Transport::Knock> knocks_;
  std::vector<int> applicants_;
};

}  // namespace cohort::internal
