#pragma once

#include "pg/core/entries.h"
#include "pg/core/session.h"

namespace cohort::internal {

// The ballot of a call's first vote: the call, and the NCCL settings that ranks must share.
Ballot OpeningBallot(const Session& session);

// For a call that works on the live layout, which a rank that has aborted could not join in.
Ballot WithLiveLayout(const Core& core, Ballot ballot);

// Enrols a link. It holds no communicator yet.
std::shared_ptr<Link> NewLink(Core& core, CommunicatorSpec spec, std::string lane);

// Enrols a communicator for the link. It has not been created yet.
std::shared_ptr<Communicator> NewCommunicator(Core& core, const std::shared_ptr<Link>& link);

// Makes the links' communicators, on all of the meeting's members or on none, and ends with the
// vote that commits. A successful vote must come straight before: making an MPI communicator blocks
// until every member does. The links must be in an order that all members share.
absl::Status MakeCommunicators(Session& session, const std::shared_ptr<Meeting>& meeting,
                               const Links& links);

// Reserves slots for new links and makes the communicators that are not lazy. After a failure, the
// links that no group needs are gone. Gives the farewell for what was made.
absl::StatusOr<std::shared_ptr<Meeting>> Establish(Session& session,
                                                   const std::shared_ptr<Meeting>& meeting,
                                                   const Links& links, int keep_free);

// Runs a first collective on each communicator that has had none. Go on to a vote with the result.
absl::Status Connect(Session& session, const std::vector<std::shared_ptr<Communicator>>& all);

// The group's communicator, which a lazy or one-member group makes now, with its members alone.
absl::StatusOr<std::shared_ptr<Communicator>> CommunicatorOf(const GroupState& group);

}  // namespace cohort::internal
