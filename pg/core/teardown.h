#pragma once

#include <future>

#include "pg/core/entries.h"
#include "pg/core/session.h"

namespace cohort::internal {

// One walk over claimed ledger entries. Destroy, Release, Abort, a rollback, Reconfigure and
// Suspend differ only in what they claim.
struct Teardown {
  Resources claimed;
  // Where the members agree to go on. The farewells of claimed scopes are added.
  Meetings meetings = {};
  // Links that stay if all goes well, and go too if the teardown is forced.
  Links kept = {};
  // Not OK goes straight to the abort.
  absl::Status forced = {};
};

// Claims what is chosen, all that hangs on it, and the links that no group then needs. Of those it
// leaves the `kept` ones, and idle ones unless they are chosen.
Resources Claim(Core& core, absl::FunctionRef<bool(const Resource&)> chosen,
                const Links& kept = {});

// Waits for the work that is queued on the communicators, and for the device if asked or need be.
absl::Status Drain(Session& session,
                   const std::vector<std::shared_ptr<Communicator>>& communicators,
                   bool whole_device = false);

// Fails if a CUDA graph that captured one of them still exists after a moment.
absl::Status CheckNoGraphs(const Session& session,
                           const std::vector<std::shared_ptr<Communicator>>& communicators);

Report TearDown(Session& session, Teardown teardown);

// Aborts the links that no group needs, as after a creation that failed.
void AbortUnusedLinks(Session& session, const absl::Status& cause);

// For a failure that may have left members inside a collective call, which only an abort can end.
// Gives the cause, and says what was done.
absl::Status AbortAll(Session& session, const absl::Status& cause);

// Returns once nothing can use what was claimed; a thread then frees it.
std::shared_future<Report> TearDownInBackground(Session& session, Teardown teardown);

// Waits until at most `most` background teardowns are unfinished.
absl::Status AwaitBackground(Session& session, size_t most = 0);

// Adds what was released, and why, to another report. What is stranded is in the ledger still.
void AddReleased(const Report& from, Report& to);
// The same for what was aborted with no caller to tell.
void TellUntold(Session& session, Report& report);

// Adds to a report what else the ledger holds, so that nothing stranded goes unmentioned.
void AddRemainder(Session& session, const Resources& listed, Report& report);
// The same, but for what is in good use.
void AddStranded(Ledger& ledger, const Resources& listed, Report& report);

}  // namespace cohort::internal
