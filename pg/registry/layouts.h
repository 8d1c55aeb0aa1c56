#pragma once

#include "pg/lifecycle/communicator_factory.h"
#include "pg/lifecycle/recycler.h"
#include "pg/registry/warm_lanes.h"

namespace cohort::internal {

// Initialize and Reconfigure. pg/registry.h has the contracts.
class Layouts {
 public:
  // The references must outlive it.
  Layouts(GroupTable& table, CommunicatorFactory& factory, MulticastBudget& budget,
          Releaser& releaser, const Recycler& recycler, const Options& options,
          const Registry::Info& info)
      : table_(table),
        factory_(factory),
        budget_(budget),
        releaser_(releaser),
        recycler_(recycler),
        warm_(table, factory, releaser, options),
        options_(options),
        info_(info) {}

  // Of `over`, only the members and their order count.
  absl::Status Initialize(Call& call, LayoutConfig config, const View& over, const Site& site);
  absl::StatusOr<Report> Reconfigure(Call& call, LayoutConfig config, const Site& site);

  // Of the latest layout that was made, if any was.
  const std::optional<LayoutConfig>& latest() const { return latest_; }
  // What a new layout over `ranks` may take over, in an order that its members share: what is idle,
  // and what goes with the old layout otherwise.
  SharedList Candidates(const Members& ranks) const;

 private:
  struct Planned;

  absl::StatusOr<Planned> PlanLayout(Call& call, LayoutConfig config, const View& over,
                                     Ballot& ballot) const;
  absl::StatusOr<Ballot> VoteOnLayout(Call& call, const RendezvousPtr& rendezvous, Ballot ballot,
                                      const absl::Status& mine);
  absl::Status Build(Call& call, const RendezvousPtr& rendezvous, Planned planned, View view,
                     const Site& site);
  void ProposeKeeping(Call& call, const Members& ranks, Planned& planned, Ballot& ballot) const;
  absl::StatusOr<Report> Retire(Call& call, const RendezvousPtr& rendezvous, const Ballot& all,
                                Planned& planned, Resources& claimed);

  GroupTable& table_;
  CommunicatorFactory& factory_;
  MulticastBudget& budget_;
  Releaser& releaser_;
  const Recycler& recycler_;
  WarmLanes warm_;
  const Options& options_;
  const Registry::Info& info_;
  std::optional<LayoutConfig> latest_;
};

}  // namespace cohort::internal
