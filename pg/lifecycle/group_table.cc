#include "pg/lifecycle/group_table.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/wire.h"
#include "pg/coordination/errors.h"
#include "topology/members_math.h"

namespace cohort::internal {
namespace {

constexpr uint64_t kLayoutKey = 1;
constexpr uint64_t kIdleKey = 1;
constexpr uint64_t kParentKey = 2;

uint64_t KeyOf(const Members& members, std::string_view text) {
  return StableHash(MembersMath::Fingerprint(members), text);
}

// Whether one communicator could serve as the other.
bool Interchangeable(const CommunicatorSpec& a, const CommunicatorSpec& b) {
  return a.members == b.members && a.order == b.order && a.backend == b.backend &&
         SharingKey(a.options) == SharingKey(b.options);
}

void KeepThoseAmong(const Members& ranks, int world, SharedList& list) {
  if (ranks.size() < world) {
    std::erase_if(list, [&](const auto& one) { return !AllAmong(one->spec().members, ranks); });
  }
  SortAlike(list);
}

View FirstView(int size, int spares) {
  if (size == 0) return {.number = -1, .members = {}};
  spares = std::clamp(spares, 0, size - 1);  // Create refuses any other number.
  return {.members = Members::Range(0, size - spares),
          .spares = Members::Range(size - spares, spares)};
}

// A child runs in one order with its siblings, so it stays in its lane.
bool CanTakeOver(const SharedCommunicator& left, const CommunicatorSpec& wanted,
                 const std::string& lane) {
  return Interchangeable(left.spec(), wanted) &&
         (left.spec().options.nvls_priority < 0) == (wanted.options.nvls_priority < 0) &&
         (left.parent() == nullptr || left.parent()->lane() == lane);
}

}  // namespace

void SortAlike(SharedList& list) {
  std::ranges::sort(list, {}, [](const auto& shared) { return shared->spec().id; });
}

std::shared_ptr<SharedCommunicator> BestToTakeOver(const SharedList& left,
                                                   const CommunicatorSpec& wanted,
                                                   const std::string& lane) {
  std::shared_ptr<SharedCommunicator> first;
  for (const auto& one : left) {
    if (!CanTakeOver(*one, wanted, lane)) continue;
    if (one->spec().name == wanted.name) return one;
    if (first == nullptr) first = one;
  }
  return first;
}

GroupTable::GroupTable(Ledger& ledger, const Backends& backends, const Options& options, int rank,
                       int size, std::shared_ptr<Fence> fence)
    : ledger_(ledger),
      backends_(backends),
      options_(options),
      rank_(rank),
      fence_(std::move(fence)),
      size_(std::max(size, rank + 1)),
      membership_(FirstView(size, options.spares)),
      active_(membership_.view()),
      home_(active_) {}

absl::StatusOr<Group> GroupTable::Find(std::string_view kind_or_name) const {
  const std::shared_ptr<Scope> scope = layout();
  const std::optional<std::string> kind =
      scope ? scope->layout->Resolve(kind_or_name) : std::nullopt;
  const GroupStates all = groups();
  for (auto at = all.rbegin(); at != all.rend(); ++at) {
    const bool of_layout = (*at)->origin == GroupState::kLayout;
    if (of_layout ? (*at)->name() == kind : (*at)->name() == kind_or_name) return Handles::Of(*at);
  }
  const auto append_name = [](std::string* text, const auto& group) { *text += group->name(); };
  return absl::NotFoundError(
      absl::StrCat("rank ", rank_, " is in no group \"", kind_or_name, "\"; ",
                   all.empty() ? "it has none, so call Initialize first" : "it has ",
                   absl::StrJoin(all, ", ", append_name)));
}

std::shared_ptr<GroupState> GroupTable::Default(const Members& ranks) const {
  for (const auto& group : ledger_.Live<GroupState>(KeyOf(ranks, "default"))) {
    if (group->origin == GroupState::kDefault && group->members() == ranks) return group;
  }
  return nullptr;
}

std::shared_ptr<Scope> GroupTable::layout() const {
  const List<Scope> scopes = ledger_.Live<Scope>(kLayoutKey);
  return scopes.empty() ? nullptr : scopes.front();
}

absl::StatusOr<Mesh> GroupTable::LiveMesh() const {
  const std::shared_ptr<Scope> scope = layout();
  const View ranks = view();
  // The ranks are another layout's if another thread has changed it meanwhile.
  if (scope == nullptr || scope != layout()) {
    return absl::FailedPreconditionError("no layout is live; call Initialize first");
  }
  if (!ranks.order.empty()) {
    return absl::FailedPreconditionError(
        "a mesh's ranks ascend, and these no longer do; make a Mesh of the places, and look its "
        "ranks up in places()");
  }
  const Mesh mesh = scope->layout->mesh();
  return Mesh::Create(mesh.axes(), MembersMath::Select(ranks.members, mesh.ranks()));
}

Members GroupTable::active() const {
  const MutexLock lock(mutex_);
  return active_.members;
}

View GroupTable::view() const {
  const MutexLock lock(mutex_);
  return active_;
}

View GroupTable::home() const {
  const MutexLock lock(mutex_);
  return home_;
}

void GroupTable::PublishView() {
  const MutexLock lock(mutex_);
  active_ = membership_.view();
}

void GroupTable::PublishChange(int size) {
  size_ = std::max<int>(size_, size);
  const MutexLock lock(mutex_);
  home_ = active_ = membership_.view();
}

Ballot GroupTable::WithLiveLayout(Ballot ballot) const {
  const std::shared_ptr<Scope> scope = layout();
  ballot.Require("the live layout", scope ? absl::StrCat(absl::Hex(scope->farewell->id()))
                                          : "none (never made, or aborted)");
  return ballot;
}

uint64_t GroupTable::LaneKey(const Members& members, const std::string& lane) const {
  return lane.empty() ? 0 : KeyOf(members, options_.sharing == Sharing::kAll ? "" : lane);
}

std::shared_ptr<SharedCommunicator> GroupTable::AddShared(
    CommunicatorSpec spec, std::string lane, const std::shared_ptr<SharedCommunicator>& parent) {
  spec.rank = spec.order.empty()
                  ? *spec.members.PlaceOf(rank_)
                  : static_cast<int>(std::ranges::find(spec.order, rank_) - spec.order.begin());
  spec.collective_deadline = *options_.collective_deadline;
  const uint64_t key = spec.is_parent ? kParentKey : LaneKey(spec.members, lane);
  auto backend = backends_.Of(spec.backend);
  auto shared = std::make_shared<SharedCommunicator>(std::move(spec), std::move(backend), parent);
  shared->lane_ = std::move(lane);
  // Only the turn's holder ends a parent.
  ledger_.Enrol(shared, parent ? Resources{parent} : Resources(), key).IgnoreError();
  return shared;
}

std::shared_ptr<SharedCommunicator> GroupTable::FindShareable(const CommunicatorSpec& wanted,
                                                              const std::string& lane,
                                                              bool deferred_only) const {
  if (lane.empty() || options_.sharing == Sharing::kNone) return nullptr;
  for (const auto& shared : ledger_.Live<SharedCommunicator>(LaneKey(wanted.members, lane))) {
    if (deferred_only && shared->deferral() == SharedCommunicator::Deferral::kNone) continue;
    if (shared->awake() && !shared->failed() && Interchangeable(shared->spec(), wanted)) {
      return shared;
    }
  }
  return nullptr;
}

SharedList GroupTable::SharedAmongActive() const {
  SharedList list = shared();
  KeepThoseAmong(membership_.members(), size_, list);
  return list;
}

SharedList GroupTable::parents() const { return ledger_.Live<SharedCommunicator>(kParentKey); }

SharedList GroupTable::idle() const { return ledger_.Live<SharedCommunicator>(kIdleKey); }

SharedList GroupTable::IdleAmong(const Members& ranks) const {
  SharedList list = idle();
  KeepThoseAmong(ranks, size_, list);
  return list;
}

std::shared_ptr<SharedCommunicator> GroupTable::FindIdle(const CommunicatorSpec& wanted,
                                                         const std::string& lane,
                                                         const SharedList& spoken_for) const {
  SharedList list = idle();
  std::erase_if(list, [&](const auto& one) {
    return !one->awake() || one->failed() || std::ranges::count(spoken_for, one) > 0;
  });
  SortAlike(list);
  return BestToTakeOver(list, wanted, lane);
}

void GroupTable::MakeIdle(const SharedList& list,
                          absl::FunctionRef<const Rendezvous&(const Members&)> rendezvous_of) {
  for (const auto& shared : list) {
    if (shared->idle()) continue;
    shared->idle_since_ = idlings_ + 1;
    shared->deferral_ = SharedCommunicator::Deferral::kNone;
    if (const auto made = shared->communicator()) made->set_idle(true);
    ledger_.SetKey(*shared, kIdleKey);
    if (ledger_.HasUser<Scope>(*shared)) continue;
    const CommunicatorSpec& spec = shared->spec();
    auto farewell = rendezvous_of(spec.members).OpenFarewell(spec.members, spec.id);
    ledger_.Enrol(std::make_shared<Scope>(std::move(farewell)), {shared}).IgnoreError();
  }
  ++idlings_;
}

void GroupTable::EndIdleness(SharedCommunicator& shared, std::string lane) {
  if (std::exchange(shared.idle_since_, 0) == 0) return;
  shared.lane_ = std::move(lane);
  shared.last_layout_ = 0;
  if (const auto made = shared.communicator()) made->set_idle(false);
  ledger_.SetKey(shared, LaneKey(shared.spec().members, shared.lane_));
}

GroupStates GroupTable::GroupsOf(const SharedCommunicator& shared) const {
  return Only<GroupState>(ledger_.UsersOf(shared));
}

int64_t GroupTable::LastNamesake(std::string_view name, const Members& members) const {
  const auto newest = ledger_.Newest<GroupState>(KeyOf(members, name));
  return newest ? newest->namesake : 0;
}

absl::StatusOr<Group> GroupTable::AddGroup(GroupState::Origin origin, std::string name,
                                           const Site& site,
                                           const std::shared_ptr<SharedCommunicator>& shared,
                                           int64_t namesake, std::shared_ptr<Rendezvous> farewell) {
  const uint64_t key = namesake > 0 ? KeyOf(shared->spec().members, name) : 0;
  auto group = std::make_shared<GroupState>(owner_, origin, std::move(name), site.text, shared,
                                            namesake, fence_);
  COHORT_RETURN_IF_ERROR(ledger_.Enrol(group, {shared}, key));
  if (farewell != nullptr) {
    COHORT_RETURN_IF_ERROR(ledger_.Enrol(std::make_shared<Scope>(std::move(farewell)), {group}));
  }
  return Handles::Of(std::move(group));
}

absl::Status GroupTable::AddLayout(Layout layout, const Plan& plan, const SharedList& shared,
                                   const Site& site, std::shared_ptr<Rendezvous> farewell) {
  ++layouts_made_;
  for (size_t i = 0; i < shared.size(); ++i) {
    shared[i]->lane_ = plan.communicators[i].lane;
    shared[i]->last_layout_ = layouts_made_;
    ledger_.SetKey(*shared[i], LaneKey(shared[i]->spec().members, shared[i]->lane_));
  }
  const auto scope = std::make_shared<Scope>(std::move(farewell), std::move(layout));
  COHORT_RETURN_IF_ERROR(ledger_.Enrol(scope, {}, kLayoutKey));
  for (const PlannedGroup& planned : plan.groups) {
    const auto group =
        std::make_shared<GroupState>(owner_, GroupState::kLayout, planned.name, site.text,
                                     shared[planned.communicator], 0, fence_);
    COHORT_RETURN_IF_ERROR(ledger_.Enrol(group, {group->shared, scope}));
  }
  return absl::OkStatus();
}

Resources GroupTable::ClaimIfUnused(const SharedList& candidates) {
  Resources unused;
  std::set<const Resource*> seen;
  for (const auto& shared : candidates) {
    if (!seen.insert(shared.get()).second || shared->idle() || shared->spec().is_parent) continue;
    if (!ledger_.HasUser<GroupState>(*shared)) unused.push_back(shared);
  }
  return ledger_.Claim(unused);
}

Resources GroupTable::Claim(const Resources& roots) {
  Resources claimed = ledger_.Claim(roots);
  SharedList candidates;
  for (const auto& group : Only<GroupState>(claimed)) candidates.push_back(group->shared);
  return Joined(std::move(claimed), ClaimIfUnused(candidates));
}

Resources GroupTable::ClaimWithUnused(const Resources& roots, const SharedList& kept) {
  Resources claimed = ledger_.Claim(roots);
  SharedList candidates = shared();
  std::erase_if(candidates, [&](const auto& one) { return std::ranges::count(kept, one) > 0; });
  return Joined(std::move(claimed), ClaimIfUnused(candidates));
}

Resources GroupTable::ClaimFamilies(const Resources& claimed) {
  if (std::ranges::none_of(Only<SharedCommunicator>(claimed), &SharedCommunicator::in_family) &&
      std::ranges::none_of(Only<Communicator>(claimed), &Communicator::parent)) {
    return {};
  }
  return Claim(Joined(AsResources(parents()), ledger_.Live<Scope>(kLayoutKey)));
}

Resources GroupTable::GroupsEndedByDestroy() const {
  Resources roots = AsResources(ledger_.Live<Scope>(kLayoutKey));
  for (const auto& group : groups()) {
    if (group->origin == GroupState::kFurther) roots.push_back(group);
  }
  return roots;
}

}  // namespace cohort::internal
