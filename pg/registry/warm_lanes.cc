#include "pg/registry/warm_lanes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/wire.h"
#include "topology/domain.h"

namespace cohort::internal {
namespace {

bool CanBeChild(const CommunicatorSpec& spec, const std::string& lane) {
  return spec.backend == Backend::kNccl && CanBeWarmChild(lane, spec.members.size(), spec.options);
}

std::shared_ptr<SharedCommunicator> OfLane(const SharedList& parents, const std::string& lane) {
  const auto found = std::ranges::find(parents, lane, &SharedCommunicator::lane);
  return found == parents.end() ? nullptr : *found;
}

}  // namespace

std::shared_ptr<SharedCommunicator> WarmLanes::ParentOf(const Splits& splits,
                                                        const CommunicatorSpec& spec,
                                                        const std::string& lane) {
  return CanBeChild(spec, lane) ? OfLane(splits.parents(), lane) : nullptr;
}

SharedList WarmLanes::ParentsOver(const Members& ranks) const {
  SharedList parents = table_.parents();
  std::erase_if(parents, [&](const auto& one) { return one->spec().members != ranks; });
  return parents;
}

absl::Status WarmLanes::MakeParents(Call& call, const RendezvousPtr& rendezvous, const Ballot& all,
                                    const Site& site) {
  SharedList fresh;
  RendezvousList farewells;
  for (const auto& [name, asked] : all.maxima()) {
    std::string_view lane = name;
    if (!absl::ConsumePrefix(&lane, kParentPrefix)) continue;
    const uint64_t id = StableHash(rendezvous->id(), name);
    fresh.push_back(table_.AddShared({.name = name,
                                      .site = site.text,
                                      .members = rendezvous->members(),
                                      .backend = Backend::kNccl,
                                      .id = id,
                                      .is_parent = true},
                                     std::string(lane)));
    farewells.push_back(rendezvous->OpenFarewell(rendezvous->members(), id));
    COHORT_RETURN_IF_ERROR(
        call.ledger().Enrol(std::make_shared<Scope>(farewells.back()), {fresh.back()}));
  }
  if (fresh.empty()) return absl::OkStatus();
  const absl::Status status =
      factory_.Establish(call, rendezvous, {fresh}, farewells, options_.nvls.reserve);
  if (!status.ok()) releaser_.RollBack(call, AsResources(fresh), status);
  return status;
}

absl::StatusOr<Splits> WarmLanes::Prepare(Call& call, const RendezvousPtr& rendezvous,
                                          const std::vector<CommunicatorSpec>& specs,
                                          const std::vector<std::string>& lanes, SharedList& kept,
                                          const Site& site) {
  if (!options_.warm || options_.lazy || !call.backends().primary()->can_split()) return Splits();
  const Members& ranks = rendezvous->members();
  while (true) {
    const SharedList parents = ParentsOver(ranks);
    Ballot ballot = call.NewBallot();
    for (const auto& parent : parents) {
      ballot.Pledge("parents", parent->spec().id, ranks);
      if (!parent->awake() || parent->failed()) ballot.Max("unsound", 1);
    }
    for (size_t i = 0; i < specs.size(); ++i) {
      if (kept[i] != nullptr && !kept[i]->live()) kept[i] = nullptr;
      if (kept[i] != nullptr || !CanBeChild(specs[i], lanes[i])) continue;
      const std::string name = absl::StrCat(kParentPrefix, lanes[i]);
      const std::shared_ptr<SharedCommunicator> parent = OfLane(parents, lanes[i]);
      if (parent == nullptr) ballot.Max(name, 1);
      Splits::Announce(parent ? parent->spec().id : StableHash(rendezvous->id(), name), specs[i].id,
                       ballot);
    }
    COHORT_ASSIGN_OR_RETURN(const Ballot all,
                            call.Vote(rendezvous, std::move(ballot), call.interruption()));
    if (all.Balanced("parents") && !all.MaxOf("unsound")) {
      COHORT_RETURN_IF_ERROR(MakeParents(call, rendezvous, all, site));
      return Splits(all, ParentsOver(ranks));
    }
    releaser_.RollBack(call, AsResources(parents),
                       absl::AbortedError("a warm lane had failed or been aborted on some rank"));
  }
}

}  // namespace cohort::internal
