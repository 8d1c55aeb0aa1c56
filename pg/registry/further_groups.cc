#include "pg/registry/further_groups.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "absl/strings/str_join.h"
#include "base/wire.h"
#include "pg/coordination/errors.h"
#include "topology/members_math.h"

namespace cohort::internal {
namespace {

absl::Status CheckBackend(const Call& call, Backend backend) {
  if (call.backends().Of(backend) != nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(
      backend == Backend::kHost
          ? "a CPU group needs the MPI bootstrap; create the registry with it"
          : "the registry runs on the host backend; create it with the NCCL backend");
}

}  // namespace

absl::StatusOr<FurtherGroups::Wanted> FurtherGroups::Want(const Call& call,
                                                          absl::Span<const int> ranks,
                                                          const GroupSpec& spec,
                                                          const Site& site) const {
  COHORT_ASSIGN_OR_RETURN(Members members, Members::Of(ranks));
  if (const int last = members.empty() ? 0 : members[members.size() - 1]; last >= table_.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no rank ", last, "; the registry's ranks are 0 to ", table_.size() - 1));
  }
  const absl::StatusOr<GroupOptions> options = CheckedOptions(spec.options);
  Wanted wanted = {.spec = {.name = spec.name,
                            .site = site.text,
                            .members = std::move(members),
                            .backend = spec.cpu ? Backend::kHost : info_.backend,
                            .options = options.value_or(GroupOptions())},
                   .lane = spec.lane,
                   .status = options.status()};
  if (spec.keep_order && !std::ranges::is_sorted(ranks)) {
    wanted.spec.order.assign(ranks.begin(), ranks.end());
  }
  wanted.deferred = spec.deferred && options_.lazy && wanted.spec.backend == Backend::kNccl;
  wanted.status.Update(CheckBackend(call, wanted.spec.backend));
  return wanted;
}

absl::StatusOr<FurtherGroups::Wanted> FurtherGroups::WantOwn(const Call& call,
                                                             absl::Span<const int> ranks,
                                                             const GroupSpec& spec,
                                                             const Site& site) const {
  const std::string where = absl::StrCat(call.name(), " on rank ", info_.rank, ": ");
  absl::StatusOr<Wanted> wanted = Want(call, ranks, spec, site);
  COHORT_RETURN_IF_ERROR(Annotate(where, wanted.status()));
  if (wanted->spec.members.Contains(info_.rank)) return wanted;
  return absl::InvalidArgumentError(absl::StrCat(where, "it is not among the members \"",
                                                 wanted->spec.members.ToString(),
                                                 "\"; make the call on members alone"));
}

void FurtherGroups::Require(const Wanted& wanted, Ballot& ballot) {
  ballot.Require("the group's name", wanted.spec.name);
  ballot.Require("the group's backend", std::string(BackendName(wanted.spec.backend)));
  RequireGroupSettings(wanted.lane, wanted.spec, ballot);
}

absl::StatusOr<std::vector<Group>> FurtherGroups::MakeAll(Call& call,
                                                          const RendezvousPtr& rendezvous,
                                                          Ballot ballot, absl::Status status,
                                                          std::vector<Wanted> mine,
                                                          GroupState::Origin origin) {
  // Ranks may hold different communicators, so they use old ones only if all offer the very same.
  SharedList shared;
  for (const Wanted& one : mine) {
    status.Update(one.status);
    auto offer = table_.FindShareable(one.spec, one.lane, /*deferred_only=*/false);
    if (offer == nullptr) offer = table_.FindIdle(one.spec, one.lane, shared);
    if (offer != nullptr) ballot.Pledge("offers", offer->spec().id + one.index, one.spec.members);
    if (one.spec.backend == Backend::kHost) ballot.Max("new on host", offer ? 0 : 1);
    ballot.Max("namesake", table_.LastNamesake(one.spec.name, one.spec.members));
    shared.push_back(std::move(offer));
  }
  COHORT_ASSIGN_OR_RETURN(const Ballot all, call.Vote(rendezvous, std::move(ballot), status));

  const bool agreed = all.Balanced("offers");
  Batch fresh = {.list = {}, .any_on_host = all.MaxOf("new on host") >= (agreed ? 1 : 0)};
  RendezvousList farewells;
  std::set<const SharedCommunicator*> gained;  // By this call, so that its later groups may share.
  for (size_t i = 0; i < mine.size(); ++i) {
    CommunicatorSpec& spec = mine[i].spec;
    spec.id = StableHash(rendezvous->id(), absl::StrCat(mine[i].index, " ", spec.name));
    farewells.push_back(rendezvous->OpenFarewell(spec.members, spec.id));
    if (auto earlier = table_.FindShareable(spec, mine[i].lane, /*deferred_only=*/false);
        gained.contains(earlier.get())) {
      shared[i] = std::move(earlier);
    } else if (shared[i] == nullptr || !agreed) {
      shared[i] = fresh.list.emplace_back(table_.AddShared(spec, mine[i].lane));
    }
    table_.EndIdleness(*shared[i], mine[i].lane);
    if (agreed) gained.insert(shared[i].get());
  }
  COHORT_RETURN_IF_ERROR(factory_.Establish(call, rendezvous, std::move(fresh), farewells));
  std::vector<Group> groups;
  for (size_t i = 0; i < mine.size(); ++i) {
    const CommunicatorSpec& spec = mine[i].spec;
    const int64_t last =
        std::max(*all.MaxOf("namesake"), table_.LastNamesake(spec.name, spec.members));
    COHORT_ASSIGN_OR_RETURN(groups.emplace_back(),
                            table_.AddGroup(origin, spec.name, Site(spec.site), shared[i], last + 1,
                                            std::move(farewells[i])));
  }
  return groups;
}

absl::StatusOr<Group> FurtherGroups::MakeOne(Call& call, Wanted wanted, GroupState::Origin origin) {
  const RendezvousPtr rendezvous = call.Meet(wanted.spec.members);
  Ballot ballot = OpeningBallot(call);
  Require(wanted, ballot);
  COHORT_ASSIGN_OR_RETURN(
      const std::vector<Group> made,
      MakeAll(call, rendezvous, std::move(ballot), absl::OkStatus(), {std::move(wanted)}, origin));
  return made[0];
}

// Members that name and release the same groups in the same order come to the same ids.
absl::StatusOr<Group> FurtherGroups::Defer(Wanted wanted) {
  CommunicatorSpec& spec = wanted.spec;
  // Nobody attends this rendezvous. It counts these members' deferred groups, failed ones too.
  spec.id = Rendezvous::Next(mailbox_, "naming", spec.members)->id();
  COHORT_RETURN_IF_ERROR(wanted.status);
  auto shared = table_.FindShareable(spec, wanted.lane, /*deferred_only=*/true);
  if (shared == nullptr) {
    shared = table_.AddShared(spec, wanted.lane);
    shared->set_deferral(SharedCommunicator::Deferral::kUnsettled);
  }
  return table_.AddGroup(GroupState::kFurther, spec.name, Site(spec.site), shared,
                         table_.LastNamesake(spec.name, spec.members) + 1, nullptr);
}

absl::StatusOr<Group> FurtherGroups::New(Call& call, absl::Span<const int> ranks,
                                         const GroupSpec& spec, const Site& site) {
  COHORT_ASSIGN_OR_RETURN(Wanted wanted, WantOwn(call, ranks, spec, site));
  if (wanted.deferred) return Defer(std::move(wanted));
  return MakeOne(call, std::move(wanted), GroupState::kFurther);
}

absl::StatusOr<std::vector<Group>> FurtherGroups::NewMany(Call& call,
                                                          absl::Span<const GroupRequest> requests,
                                                          const Site& site) {
  std::vector<Wanted> mine;
  std::set<int> attending;
  uint64_t digest = 0;
  absl::Status status;
  for (size_t index = 0; index < requests.size(); ++index) {
    const GroupRequest& request = requests[index];
    const std::string where =
        absl::StrCat("request ", index, " of NewGroups (\"", request.spec.name, "\"): ");
    absl::StatusOr<Wanted> wanted = Want(call, request.members, request.spec, site);
    COHORT_RETURN_IF_ERROR(Annotate(where, wanted.status()));
    if (request.members.empty()) {
      return absl::InvalidArgumentError(where + "it has no members; name some, or leave it out");
    }
    status.Update(Annotate(where, wanted->status));
    Ballot settings(0);
    Require(*wanted, settings);
    digest = StableHash(digest + MembersMath::Fingerprint(wanted->spec.members) + wanted->deferred,
                        settings.Encode());
    if (!wanted->deferred) attending.insert(request.members.begin(), request.members.end());
    wanted->index = index;
    if (wanted->spec.members.Contains(info_.rank)) mine.push_back(*std::move(wanted));
  }

  std::vector<Group> made;
  if (attending.contains(info_.rank)) {
    Ballot ballot = OpeningBallot(call);
    ballot.Require("the list of requests",
                   absl::StrCat(requests.size(), " with digest ", absl::Hex(digest)));
    std::vector<Wanted> now = mine;
    std::erase_if(now, [](const Wanted& one) { return one.deferred; });
    const Members members = *Members::Of(std::vector(attending.begin(), attending.end()));
    COHORT_ASSIGN_OR_RETURN(made, MakeAll(call, call.Meet(members), std::move(ballot), status,
                                          std::move(now), GroupState::kFurther));
  }
  COHORT_RETURN_IF_ERROR(status);
  for (size_t i = 0; i < mine.size(); ++i) {
    if (!mine[i].deferred) continue;
    COHORT_ASSIGN_OR_RETURN(Group group, Defer(std::move(mine[i])));
    made.insert(made.begin() + static_cast<ptrdiff_t>(i), std::move(group));
  }
  return made;
}

absl::StatusOr<std::optional<Group>> FurtherGroups::Split(Call& call, const GroupState& parent,
                                                          int color, int key, const GroupSpec& spec,
                                                          const Site& site) {
  const CommunicatorSpec& whole = parent.shared->spec();
  const RendezvousPtr rendezvous = call.Meet(whole.members);
  COHORT_ASSIGN_OR_RETURN(const Wanted settings, Want(call, {}, spec, site));
  Ballot ballot = OpeningBallot(call);
  ballot.Require("the group to split", parent.name());
  Require(settings, ballot);
  absl::Status status = parent.Usable();
  status.Update(settings.status);
  COHORT_RETURN_IF_ERROR(call.Vote(rendezvous, std::move(ballot), status).status());

  Writer choice;
  if (color >= 0) choice.Int(color).Int(key).Int(whole.rank).Int(info_.rank);
  const auto choices = call.Gather(*rendezvous, {{"colors", whole.members, choice.Take()}});
  std::vector<Wanted> mine;
  if (choices.ok() && color >= 0) {
    std::set<std::tuple<int64_t, int64_t, int64_t>> alike;
    for (Reader reader(choices->front()); reader.more();) {
      const bool same = reader.Int() == color;
      const std::tuple<int64_t, int64_t, int64_t> member{reader.Int(), reader.Int(), reader.Int()};
      if (same) alike.insert(member);
    }
    std::vector<int> ranks;
    ranks.reserve(alike.size());
    for (const auto& member : alike) ranks.push_back(static_cast<int>(std::get<2>(member)));
    GroupSpec ordered = spec;
    ordered.keep_order = true;
    mine.push_back(*Want(call, ranks, ordered, site));
  }
  COHORT_ASSIGN_OR_RETURN(const std::vector<Group> made,
                          MakeAll(call, rendezvous, call.NewBallot(), choices.status(),
                                  std::move(mine), GroupState::kFurther));
  return made.empty() ? std::nullopt : std::optional(made[0]);
}

absl::StatusOr<Group> FurtherGroups::Default(Call& call, const Site& site) {
  if (auto group = table_.Default()) return Handles::Of(std::move(group));
  return MakeOne(call,
                 {.spec = {.name = "default",
                           .site = site.text,
                           .members = table_.active(),
                           .order = table_.view().order,
                           .backend = info_.backend},
                  .lane = ""},
                 GroupState::kDefault);
}

absl::StatusOr<Group> FurtherGroups::Borrow(Call& call, NativeCommunicator native,
                                            absl::Span<const int> ranks, const GroupSpec& spec,
                                            const Site& site) {
  COHORT_ASSIGN_OR_RETURN(Wanted wanted, WantOwn(call, ranks, spec, site));
  COHORT_RETURN_IF_ERROR(CheckBackend(call, native.backend));
  if (native.backend == Backend::kNccl && native.handle == 0) {
    return absl::InvalidArgumentError("Borrow was given a null communicator; pass a live one");
  }
  wanted.spec.backend = native.backend;
  wanted.spec.id = StableHash(MembersMath::Fingerprint(wanted.spec.members), spec.name);
  wanted.spec.borrowed = native.handle;
  const auto shared = table_.AddShared(std::move(wanted.spec), "");
  COHORT_RETURN_IF_ERROR(factory_.Adopt(call, shared));
  return table_.AddGroup(GroupState::kBorrowed, spec.name, site, shared, 0, nullptr);
}

// Not ncclCommShrink: that needs the parent alive, and the watchdog has usually aborted it by now.
absl::StatusOr<Group> FurtherGroups::Shrink(Call& call, const GroupState& group,
                                            const Members& lost, const Site& site) {
  const SharedCommunicator& old = *group.shared;
  std::vector<int> survivors = old.spec().Ranks();
  std::erase_if(survivors, [&](int rank) { return lost.Contains(rank); });
  const GroupSpec spec = {.name = group.name(),
                          .options = old.spec().options,
                          .cpu = !old.on_gpu(),
                          .keep_order = true};
  COHORT_ASSIGN_OR_RETURN(Wanted wanted, WantOwn(call, survivors, spec, site));
  const absl::Status cause =
      absl::AbortedError(absl::StrCat("rank ", info_.rank, " took ", RanksText(lost), " for lost"));
  // What is left of the layout works on, but its members can no longer all meet to release it.
  if (const auto scope = table_.layout(); scope && AnyAmong(lost, scope->farewell->members())) {
    scope->farewell->Leave(cause);
  }
  SharedList doomed = table_.shared();
  std::erase_if(doomed,
                [&](const auto& shared) { return !AnyAmong(lost, shared->spec().members); });
  releaser_.RollBack(call, AsResources(doomed), cause);
  return MakeOne(call, std::move(wanted), GroupState::kFurther);
}

}  // namespace cohort::internal
