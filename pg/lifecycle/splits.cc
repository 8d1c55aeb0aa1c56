#include "pg/lifecycle/splits.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/wire.h"

namespace cohort::internal {
namespace {

constexpr std::string_view kSplitPrefix = "split ";

// A child of this rank alone, for a split that gives it no other. It could pass NCCL_SPLIT_NOCOLOR
// instead, but for gpu::nccl::kFailedSplitKillsBystanders.
std::shared_ptr<Communicator> EnrolFiller(Call& call,
                                          const std::shared_ptr<SharedCommunicator>& parent,
                                          uint64_t id) {
  auto filler = parent->backend()->NewCommunicator({.name = absl::StrCat("filler:", parent->lane()),
                                                    .site = parent->spec().site,
                                                    .members = Members::Range(call.rank(), 1),
                                                    .backend = parent->spec().backend,
                                                    .id = id},
                                                   {}, parent->communicator());
  call.WatchCutShort(*filler);
  call.ledger().Enrol(filler, {parent}).IgnoreError();  // Only the turn's holder ends that.
  return filler;
}

}  // namespace

void Splits::Announce(uint64_t parent_id, uint64_t child_id, Ballot& ballot) {
  Writer ids;
  ids.Int(static_cast<int64_t>(parent_id)).Int(static_cast<int64_t>(child_id));
  ballot.Max(absl::StrCat(kSplitPrefix, ids.Take()), 1);
}

Splits::Splits(const Ballot& all, const SharedList& parents) {
  for (const auto& [key, announced] : all.maxima()) {
    std::string_view ids = key;
    if (!absl::ConsumePrefix(&ids, kSplitPrefix)) continue;
    Reader reader(ids);
    std::vector<uint64_t>& siblings = children_[reader.Int()];
    siblings.push_back(reader.Int());
    any_ = true;
  }
  std::ranges::copy_if(parents, std::back_inserter(parents_),
                       [&](const auto& parent) { return children_.contains(parent->spec().id); });
}

absl::Status Splits::Run(Call& call, Releaser& releaser, const Communicators& children) const {
  Works works;
  Resources fillers;
  for (const auto& shared : parents_) {
    const std::shared_ptr<Communicator> parent = shared->communicator();
    Communicators turns;
    for (const uint64_t id : children_.at(shared->spec().id)) {
      const auto mine = std::ranges::find_if(children, [&](const auto& child) {
        return child->spec().id == id && child->parent() == parent.get();
      });
      turns.push_back(mine == children.end() ? EnrolFiller(call, shared, id) : *mine);
      if (mine == children.end()) fillers.push_back(turns.back());
    }
    works.push_back(call.Start(absl::StrCat("splitting \"", parent->name(), "\""), [turns] {
      for (const auto& child : turns) COHORT_RETURN_IF_ERROR(child->Create({}));
      return absl::OkStatus();
    }));
  }
  COHORT_RETURN_IF_ERROR(call.Await(works));
  if (fillers.empty()) return absl::OkStatus();
  const Report report = releaser.Run(call, {.claimed = call.ledger().Claim(fillers)});
  return report.forced.ok() ? report.error : report.forced;
}

}  // namespace cohort::internal
