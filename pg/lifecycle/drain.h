// Finding out whether work on communicators is over, before they are suspended or released.
#pragma once

#include "pg/lifecycle/call.h"
#include "pg/options.h"

namespace cohort::internal {

// Waits for the work that is queued on the communicators, and for the device if asked or need be.
absl::Status Drain(Call& call, const Communicators& communicators, bool whole_device = false);

// Fails if a CUDA graph that captured one of them still exists after a moment.
absl::Status CheckNoGraphs(const Call& call, const Communicators& communicators);

// Adds numbers that cancel only if all members have made as many collectives on it, and received
// all that was sent. A small send, or a broadcast's root, ends without its peers. Its data then
// waits in the connection, and whoever uses that next would get it.
void PledgeInStep(const Communicator& communicator, const std::string& key, Ballot& ballot);

// Tells Options::before_abort which of the claimed groups have work that an abort may cut short,
// and waits for it until `until`.
void WarnOfAbort(Call& call, const Options& options, const Resources& claimed,
                 const absl::Status& cause, Instant until);

// Tells the members of claimed groups that may have work in flight; see Mailbox::TellCutShort.
void WarnPeers(Call& call, const Resources& claimed, Instant until);

}  // namespace cohort::internal
