// The calls that end things. Each only chooses what to claim; teardown.cc does the rest.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/teardown.h"

namespace cohort::internal {
namespace {

bool Everything(const Resource&) { return true; }

// The roots of what Destroy releases.
bool EndsWithDestroy(const Resource& resource) {
  if (const auto* group = dynamic_cast<const GroupState*>(&resource)) return !group->spared();
  if (const auto* scope = dynamic_cast<const Scope*>(&resource)) return scope->layout.has_value();
  if (const auto* link = dynamic_cast<const Link*>(&resource)) return link->idle;
  return resource.kind() == "staging";
}

// Runs `work` in a session for which the running lifecycle call, if there is one, has made way.
Report Interrupting(Core& core, const char* call, const absl::Status& cause,
                    absl::FunctionRef<Report(Session&)> work) {
  const bool admissible = getpid() == core.process && !Resource::Releasing::here(&core.ledger);
  if (admissible) core.turn.AnnounceAbort(cause);
  const absl::Cleanup withdraw = [&] {
    if (admissible) core.turn.WithdrawAbort();
  };
  Session session(core, call, Session::kAbort);
  return session.refusal().ok() ? work(session) : Refused(session.refusal());
}

// Tears down, waits for background teardowns, and accounts for all that is left.
Report EndAll(Session& session, absl::FunctionRef<bool(const Resource&)> chosen,
              const absl::Status& forced) {
  Core& core = session.core();
  const absl::Time abort_deadline = session.abort_deadline();
  const Resources claimed = Claim(core, chosen);
  Report report = TearDown(session, {.claimed = claimed, .forced = forced});
  TellUntold(session, report);
  // Each ends by its own deadline, which is earlier than this call's.
  for (const auto& job : core.background) {
    job->Wait(forced.ok() ? std::max(session.work_deadline(), abort_deadline) : abort_deadline);
  }
  std::erase_if(core.background, [](const auto& job) { return job->done(); });
  AddRemainder(session, claimed, report);
  return report;
}

}  // namespace

Report Refused(const absl::Status& why) {
  Report report;
  report.error = why;
  return report;
}

Report Destroy(Core& core) {
  Session session(core, "Destroy");
  if (!session.refusal().ok()) return Refused(session.refusal());
  return EndAll(session, EndsWithDestroy, absl::OkStatus());
}

std::shared_future<Report> DestroyInBackground(Core& core) {
  Session session(core, "Destroy");  // Peers may be in the plain one.
  if (!session.refusal().ok()) {
    std::promise<Report> refused;
    refused.set_value(Refused(session.refusal()));
    return refused.get_future();
  }
  const absl::Status room = AwaitBackground(session, core.options.max_background - 1);
  return TearDownInBackground(session, {.claimed = Claim(core, EndsWithDestroy), .forced = room});
}

Report Release(Core& core, const Resources& resources) {
  Session session(core, "Release");
  if (!session.refusal().ok()) return Refused(session.refusal());
  for (const auto& group : Only<GroupState>(resources)) {
    if (group->origin != GroupState::kLayout || !group->live()) continue;
    return Refused(absl::FailedPreconditionError(
        absl::StrCat("group \"", group->name(),
                     "\" is part of the layout; release that with Destroy or Reconfigure")));
  }
  const Resources claimed = Claim(core, AnyOf(resources));
  Report report = TearDown(session, {.claimed = claimed});
  AddStranded(core.ledger, claimed, report);
  return report;
}

Report Abort(Core& core, const absl::Status& cause) {
  return Interrupting(core, "Abort", cause,
                      [&](Session& session) { return EndAll(session, Everything, cause); });
}

void AbortUnasked(Core& core, const absl::Status& fault) {
  Interrupting(core, "the watchdog", fault, [&](Session& session) {
    AddReleased(TearDown(session, {.claimed = Claim(core, Everything), .forced = fault}),
                core.untold);
    return Report();
  });
}

void JoinAtExit(Core& core) {
  const absl::Status cause =
      absl::AbortedError(absl::StrCat("rank ", core.info.rank, " is exiting"));
  Interrupting(core, "the exit", cause, [&](Session& session) {
    for (const auto& job : core.background) job->Wait(session.abort_deadline());
    core.exited = true;
    return Report();
  });
}

void Close(Core& core, bool unwinding) {
  if (!unwinding) {
    // In two steps, since peers may call Destroy first.
    Session session(core, "Destroy");
    if (session.refusal().ok() &&
        TearDown(session, {.claimed = Claim(core, EndsWithDestroy)}).forced.ok()) {
      EndAll(session, Everything, absl::OkStatus());
    }
  }
  Abort(core,
        absl::AbortedError(absl::StrCat("the registry of rank ", core.info.rank, " was destroyed",
                                        unwinding ? " by an exception" : "")));
  Session session(core, "Destroy", Session::kAbort);
  if (!session.refusal().ok()) return;
  for (const auto& work : std::exchange(core.deferred, {})) work();
  if (core.mailbox != nullptr) core.mailbox->Shut();
  // Freeing device memory waits for the GPU, which may be stuck.
  Job(
      "closing the GPU", [gpu = std::move(core.gpu)] { return absl::OkStatus(); }, core.signal)
      .Wait(session.abort_deadline());
}

}  // namespace cohort::internal
