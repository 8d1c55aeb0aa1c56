#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "base/clock.h"
#include "pg/coordination/store/inbox.h"
#include "pg/store.h"

namespace cohort::internal {

// Meets the other ranks in the store and gives an inbox under keys that no earlier lifetime has
// used. When it returns, every rank's inbox is open. Blocks as long as the store does.
//
// Rank 0 draws a random session name, which goes down a tree. Each rank posts a random nonce and
// believes only an answer that repeats it, so what a crashed job left behind is never taken up.
absl::StatusOr<std::unique_ptr<StoreInbox>> Handshake(KeyValueStore& store,
                                                      const std::string& prefix, int rank, int size,
                                                      Instant deadline,
                                                      Clock& clock = Clock::System());

// One that no other call, in any process, gives.
std::string RandomName();

// How long to leave the store alone after `quiet` without news. Adds an eighth to a wait at most.
absl::Duration PollPause(absl::Duration quiet);

}  // namespace cohort::internal
