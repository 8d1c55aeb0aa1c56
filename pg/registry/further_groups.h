#pragma once

#include "pg/lifecycle/communicator_factory.h"

namespace cohort::internal {

// Makes groups outside a layout. pg/registry.h has the contracts.
class FurtherGroups {
 public:
  // The references must outlive it.
  FurtherGroups(GroupTable& table, CommunicatorFactory& factory, Releaser& releaser,
                std::shared_ptr<Mailbox> mailbox, const Options& options,
                const Registry::Info& info)
      : table_(table),
        factory_(factory),
        releaser_(releaser),
        mailbox_(std::move(mailbox)),
        options_(options),
        info_(info) {}

  absl::StatusOr<Group> New(Call& call, absl::Span<const int> ranks, const GroupSpec& spec,
                            const Site& site);
  absl::StatusOr<std::vector<Group>> NewMany(Call& call, absl::Span<const GroupRequest> requests,
                                             const Site& site);
  absl::StatusOr<std::optional<Group>> Split(Call& call, const GroupState& parent, int color,
                                             int key, const GroupSpec& spec, const Site& site);
  absl::StatusOr<Group> Default(Call& call, const Site& site);
  absl::StatusOr<Group> Borrow(Call& call, NativeCommunicator native, absl::Span<const int> ranks,
                               const GroupSpec& spec, const Site& site);
  absl::StatusOr<Group> Shrink(Call& call, const GroupState& group, const Members& lost,
                               const Site& site);

 private:
  // A group that has been asked for.
  struct Wanted {
    CommunicatorSpec spec;
    std::string lane;
    bool deferred = false;
    absl::Status status = {};  // Of its options, which peers must hear of.
    size_t index = 0;          // Among the groups of its call.
  };

  // An error is one in the ranks.
  absl::StatusOr<Wanted> Want(const Call& call, absl::Span<const int> ranks, const GroupSpec& spec,
                              const Site& site) const;
  absl::StatusOr<Wanted> WantOwn(const Call& call, absl::Span<const int> ranks,
                                 const GroupSpec& spec, const Site& site) const;
  static void Require(const Wanted& wanted, Ballot& ballot);
  // Makes this rank's groups, in an order that all share, with a vote on `ballot` first.
  absl::StatusOr<std::vector<Group>> MakeAll(Call& call, const RendezvousPtr& rendezvous,
                                             Ballot ballot, absl::Status status,
                                             std::vector<Wanted> mine, GroupState::Origin origin);
  absl::StatusOr<Group> MakeOne(Call& call, Wanted wanted, GroupState::Origin origin);
  absl::StatusOr<Group> Defer(Wanted wanted);

  GroupTable& table_;
  CommunicatorFactory& factory_;
  Releaser& releaser_;
  const std::shared_ptr<Mailbox> mailbox_;
  const Options& options_;
  const Registry::Info& info_;
};

}  // namespace cohort::internal
