// Suspend and Resume.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "pg/core/creation.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/teardown.h"

namespace cohort::internal {
namespace {

using Communicators = std::vector<std::shared_ptr<Communicator>>;

Links LinksToSuspend(Core& core, absl::Span<const std::string> names) {
  Links links = LinksOfAllRanks(core);
  std::erase_if(links, [&](const auto& link) {
    const auto named = [&](const auto& group) {
      return std::ranges::count(names, group->name()) > 0;
    };
    return link->spec.backend != Backend::kNccl || link->spec.borrowed ||
           link->sleep != Link::Sleep::kAwake ||
           !(names.empty() ||
             std::ranges::any_of(Only<GroupState>(core.ledger.UsersOf(*link)), named));
  });

  return links;
}

absl::Status CheckReleasable(const Session& session, const Link& link) {
  Core& core = session.core();
  const std::shared_ptr<Communicator> communicator = link.communicator();
  if (link.alone() || communicator == nullptr) return absl::OkStatus();
  bool has_graph = false;
  for (const auto& group : Only<GroupState>(core.ledger.UsersOf(link))) {
    for (const auto& user : core.ledger.UsersOf(*group)) has_graph |= user->kind() == "graph";
  }
  const bool has_registration = !core.ledger.UsersOf(*communicator).empty();
  if (!has_graph && !has_registration && !communicator->exposed()) {
    return CheckNoGraphs(session, {communicator});
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the communicator of \"", link.name(), "\" cannot be made again behind ",
      has_graph          ? "a CUDA graph"
      : has_registration ? "a registered buffer or window"
                         : "its raw handle",
      "; release that first, leave the group out, or suspend with kKeepCommunicators"));
}

absl::Status CheckSuspendable(const Session& session, Registry::SuspendMode mode,
                              const Links& links) {
  const Core& core = session.core();
  if (core.info.backend != Backend::kNccl) return absl::OkStatus();
  if (mode == Registry::kKeepCommunicators) {
    if (core.gpu->nccl->version >= gpu::kNcclSuspend) return absl::OkStatus();
    return absl::UnimplementedError(
        absl::StrCat("suspending is unsupported in NCCL ", core.info.nccl_version,
                     "; use 2.29.7 or later, or kReleaseCommunicators"));
  }
  for (const auto& link : links) COHORT_RETURN_IF_ERROR(CheckReleasable(session, *link));
  return absl::OkStatus();
}

// Makes one collective NCCL call on each communicator, and votes. A communicator on which it may
// have been made by only some members is of no more use.
absl::Status OnEach(Session& session, const std::shared_ptr<Meeting>& meeting,
                    const Communicators& all, std::string_view verb,
                    absl::Status (NcclCommunicator::*call)()) {
  Jobs jobs;
  for (const auto& one : all) {
    jobs.push_back(session.Start(absl::StrCat(verb, " \"", one->name(), "\""), [one, call] {
      return (static_cast<NcclCommunicator&>(*one).*call)();
    }));
  }
  const absl::Status verdict = session.Vote({meeting}, session.Await(jobs));
  return verdict.ok() ? verdict : AbortAll(session, verdict);
}

}  // namespace

absl::StatusOr<Report> Suspend(Core& core, Registry::SuspendMode mode,
                               absl::Span<const std::string> names) {
  Session session(core, "Suspend");
  COHORT_RETURN_IF_ERROR(session.refusal());
  const std::shared_ptr<Meeting> meeting = session.Meet(core.ranks);
  const Links links = LinksToSuspend(core, names);
  const bool keep = mode == Registry::kKeepCommunicators;
  Ballot ballot = WithLiveLayout(core, session.NewBallot());
  ballot.Require("the mode", keep ? "kKeepCommunicators" : "kReleaseCommunicators");
  ballot.Require("the list of groups", names.empty() ? "all" : absl::StrJoin(names, ","));
  for (const auto& group : Only<GroupState>(core.ledger.Live())) {
    if (std::ranges::count(names, group->name()) > 0) ballot.Max(group->name(), 1);
  }
  COHORT_ASSIGN_OR_RETURN(const Ballot all, session.Vote(meeting, std::move(ballot),
                                                         CheckSuspendable(session, mode, links)));
  for (const std::string& name : names) {
    if (all.MaxOf(name)) continue;
    return absl::NotFoundError(
        absl::StrCat("Suspend: no rank has a group \"", name, "\"; groups() lists the names"));
  }

  Communicators communicators;
  for (const auto& link : links) {
    const std::shared_ptr<Communicator> made = link->alone() ? nullptr : link->communicator();
    link->sleep = !made  ? Link::Sleep::kUnmade
                  : keep ? Link::Sleep::kSuspended
                         : Link::Sleep::kReleased;
    if (made) communicators.push_back(made);
  }
  Report report;
  Resources claimed;
  if (keep) {
    const absl::Status drained = session.Vote({meeting}, Drain(session, communicators));
    if (!drained.ok()) return AbortAll(session, drained);
    COHORT_RETURN_IF_ERROR(
        OnEach(session, meeting, communicators, "suspending", &NcclCommunicator::Suspend));
  } else {
    claimed = core.ledger.Claim(AnyOf(communicators));
    report = TearDown(session, {.claimed = claimed, .meetings = {meeting}});
  }
  AddRemainder(session, claimed, report);
  return report;
}

absl::Status Resume(Core& core) {
  Session session(core, "Resume");
  COHORT_RETURN_IF_ERROR(session.refusal());
  const std::shared_ptr<Meeting> meeting = session.Meet(core.ranks);
  COHORT_RETURN_IF_ERROR(
      session.Vote(meeting, WithLiveLayout(core, OpeningBallot(session))).status());
  Links links = LinksOfAllRanks(core);

  Links released;
  Communicators suspended;
  for (const auto& link : links) {
    if (link->sleep == Link::Sleep::kReleased) released.push_back(link);
    if (link->sleep == Link::Sleep::kSuspended) suspended.push_back(link->communicator());
  }
  // After a failure here all are still asleep, and Resume can be tried again.
  COHORT_RETURN_IF_ERROR(MakeCommunicators(session, meeting, released));
  COHORT_RETURN_IF_ERROR(
      OnEach(session, meeting, suspended, "resuming", &NcclCommunicator::Resume));
  for (const auto& link : links) {
    link->sleep = Link::Sleep::kAwake;
    if (const auto communicator = link->communicator()) communicator->set_idle(link->idle);
  }
  return absl::OkStatus();
}

}  // namespace cohort::internal
