#include "pg/lifecycle/splits.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/wire.h"

namespace cohort::internal {
namespace {

constexpr std::string_view kSplitPrefix = "split ";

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

absl::Status Splits::Run(Call& call, const Communicators& children) const {
  Works works;
  for (const auto& shared : parents_) {
    const std::shared_ptr<Communicator> parent = shared->communicator();
    Communicators turns;  // Null where this rank has no child.
    for (const uint64_t id : children_.at(shared->spec().id)) {
      const auto mine = std::ranges::find_if(children, [&](const auto& child) {
        return child->spec().id == id && child->parent() == parent.get();
      });
      turns.push_back(mine == children.end() ? nullptr : *mine);
    }
    works.push_back(call.Start(absl::StrCat("splitting \"", parent->name(), "\""), [parent, turns] {
      for (const auto& child : turns) {
        COHORT_RETURN_IF_ERROR(child ? child->Create({}) : parent->SitOutSplit());
      }
      return absl::OkStatus();
    }));
  }
  return call.Await(works);
}

}  // namespace cohort::internal
