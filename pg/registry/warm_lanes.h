#pragma once

#include "pg/lifecycle/communicator_factory.h"

namespace cohort::internal {

// The parents from which a layout's communicators are split under Options::warm.
class WarmLanes {
 public:
  // The references must outlive it.
  WarmLanes(GroupTable& table, CommunicatorFactory& factory, Releaser& releaser,
            const Options& options)
      : table_(table), factory_(factory), releaser_(releaser), options_(options) {}

  // Sees that all of the rendezvous's members have sound parents for the communicators of `specs`,
  // in `lanes`, for which `kept` has a null. If their parents differ, all families go first, and
  // the children among `kept` become null.
  absl::StatusOr<Splits> Prepare(Call& call, const RendezvousPtr& rendezvous,
                                 const std::vector<CommunicatorSpec>& specs,
                                 const std::vector<std::string>& lanes, SharedList& kept,
                                 const Site& site);

  // The one to split that communicator from, or null.
  static std::shared_ptr<SharedCommunicator> ParentOf(const Splits& splits,
                                                      const CommunicatorSpec& spec,
                                                      const std::string& lane);

 private:
  SharedList ParentsOver(const Members& ranks) const;
  absl::Status MakeParents(Call& call, const RendezvousPtr& rendezvous, const Ballot& all,
                           const Site& site);

  GroupTable& table_;
  CommunicatorFactory& factory_;
  Releaser& releaser_;
  const Options& options_;
};

}  // namespace cohort::internal
