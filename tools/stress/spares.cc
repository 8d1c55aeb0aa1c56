// The runner's part in --spares.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tools/stress/runner.h"

namespace cohort::tools::stress {
namespace {

// NCCL may tell of a dead peer at once, and the library names it within 2 s.
constexpr absl::Duration kTimeToName = absl::Seconds(3);

}  // namespace

void Runner::Hear(const Event& event) {
  if (event.name != "lost") return;
  recorder_.Update([&](Record& record) {
    for (const int rank : event.ranks.ToVector()) record.gone.push_back(rank);
    record.counted_out |= event.ranks.Contains(record.rank);
  });
}

bool Runner::HasLostAMember() {
  bool lost = false;
  recorder_.Update([&](const Record& record) {
    lost = std::ranges::find_first_of(record.gone, places_) != record.gone.end();
  });
  return lost;
}

void Runner::TakePlace(const Registry::Change& change) {
  places_ = change.places;
  // It rises with each loss, and is the same on all ranks that have this change.
  lockstep_.Regroup(places_, job_.size() - change.spares.size());
  for (const int rank : change.lost.ToVector()) unrecovered_.insert(rank);
  last_seen_ = std::min(last_seen_, Now() - change.silence);
  recorder_.Update([](Record& record) { record.standing_by = false; });
}

absl::StatusOr<bool> Runner::StandBy() {
  places_ = registry_->places();
  if (std::ranges::count(places_, job_.rank()) > 0) {
    lockstep_.Regroup(places_, 0);
    return true;
  }
  recorder_.Update([](Record& record) { record.standing_by = true; });
  recorder_.Enter("standing by");
  recorder_.Rest();
  COHORT_ASSIGN_OR_RETURN(const Registry::Change change, registry_->StandBy());
  recorder_.Tick();
  if (change.place) TakePlace(change);
  return change.place.has_value();
}

absl::StatusOr<bool> Runner::Recover(const absl::Status& failure) {
  if (places_.empty()) return failure;
  recorder_.Enter("recovery");
  recorder_.Tick();
  // Any other failure is what the tool is there to find. A summons means that a peer knows better.
  for (Backoff backoff(recorder_, kTimeToName);
       !HasLostAMember() && !absl::IsUnavailable(failure);) {
    if (!backoff.Sleep("").ok()) return failure;
  }
  recorder_.Tick();
  const absl::StatusOr<Registry::Change> change = registry_->Recover();
  recorder_.Tick();
  if (change.ok() && change->lost.empty() && unrecovered_.empty() &&
      !absl::IsUnavailable(failure)) {
    return failure;
  }
  if (!change.ok()) {
    const bool out = AbsentRanks(change.status()).Contains(job_.rank());
    recorder_.Update([&](Record& record) { record.counted_out |= out; });
    return change.status();
  }
  TakePlace(*change);
  return true;
}

absl::Status Runner::Resume(Cycle& cycle) {
  COHORT_ASSIGN_OR_RETURN(const Instant working, cycle.Resume());
  if (!unrecovered_.empty()) {
    const Recovery recovery = {{unrecovered_.begin(), unrecovered_.end()},
                               absl::ToDoubleSeconds(working - last_seen_)};
    recorder_.Update([&](Record& record) { record.recoveries.push_back(recovery); });
  }
  unrecovered_.clear();
  last_seen_ = Instant::Never();
  COHORT_ASSIGN_OR_RETURN(const Json counts, lockstep_.Union({{absl::StrCat(cycles_done_), true}}));
  for (const auto& count : counts.items()) {
    cycles_done_ = std::max(cycles_done_, std::stoi(count.key()));
  }
  COHORT_ASSIGN_OR_RETURN(extended_, lockstep_.Any(extended_));
  recorder_.Update([&](Record& record) {
    record.cycles = cycles_done_;
    record.extended = extended_;
  });
  return absl::OkStatus();
}

}  // namespace cohort::tools::stress
