#include "pg/coordination/roster.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "base/deadline.h"
#include "base/wire.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

std::vector<int> RanksOf(const std::map<int, Instant>& entries) {
  const auto ranks = std::views::keys(entries);
  return {ranks.begin(), ranks.end()};
}

}  // namespace

absl::Status LossOf(const Members& ranks) {
  return Upheaval(Naming(ranks, absl::UnavailableError(absl::StrCat(
                                    RanksText(ranks), ranks.size() == 1 ? " is" : " are",
                                    " gone (dead, frozen or cut off); call Recover"))));
}

absl::Status Roster::Halted() {
  return Upheaval(absl::UnavailableError("a rank has called Recover; call it on this one too"));
}

Roster::Roster(int rank, int founders) : rank_(rank), founders_(founders) {
  const MutexLock lock(mutex_);
  Refresh();
}

void Roster::Refresh() {
  std::set<int> gone;
  for (const int rank : std::views::keys(lost_)) gone.insert(rank);
  for (const int rank : std::views::keys(left_)) gone.insert(rank);
  const int64_t age = std::ssize(joined_) + std::ssize(gone);
  if (age == 0) {
    count_ = {Members::Range(0, founders_), 0};
  } else if (age != count_.age) {
    std::vector<int> ranks = Members::Range(0, founders_).ToVector();
    ranks.insert(ranks.end(), joined_.begin(), joined_.end());
    std::erase_if(ranks, [&](int rank) { return gone.contains(rank); });
    count_ = {*Members::Of(ranks), age};
  }
  *halted_ = summoned_ >= answered_;
  calm_ = gone.empty() && !*halted_;
  Writer all;
  all.Int(founders_).Int(summoned_).Int(faults_).Ranks({joined_.begin(), joined_.end()});
  digest_ = StableHash(0, all.Ranks(RanksOf(lost_)).Ranks(RanksOf(left_)).Take());
}

Roster::Count Roster::count() const {
  const MutexLock lock(mutex_);
  return count_;
}

Members Roster::lost() const {
  const MutexLock lock(mutex_);
  return *Members::Of(RanksOf(lost_));
}

bool Roster::IsGone(int rank) const {
  const MutexLock lock(mutex_);
  return lost_.contains(rank) || left_.contains(rank);
}

int Roster::size() const {
  const MutexLock lock(mutex_);
  return joined_.empty() ? founders_ : *joined_.rbegin() + 1;
}

int Roster::never_lost() const {
  const MutexLock lock(mutex_);
  const auto has_left = [&](int rank)
                            ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return left_.contains(rank); };
  const auto both = std::ranges::count_if(std::views::keys(lost_), has_left);
  return static_cast<int>(founders_ + std::ssize(joined_) - std::ssize(lost_) + both);
}

Instant Roster::LastSeen(const Members& ranks) const {
  const MutexLock lock(mutex_);
  Instant earliest = Instant::Never();
  for (const auto* gone : {&lost_, &left_}) {
    for (const auto& [rank, when] : *gone) {
      if (ranks.Contains(rank)) earliest = std::min(earliest, when);
    }
  }
  return earliest;
}

void Roster::Admit(int rank) {
  const MutexLock lock(mutex_);
  if (joined_.insert(rank).second) Refresh();
}

void Roster::Name(int rank, Instant last_seen) {
  const MutexLock lock(mutex_);
  if (lost_.emplace(rank, last_seen).second) Refresh();
}

void Roster::Dismiss(int rank, Instant now) {
  const MutexLock lock(mutex_);
  if (left_.emplace(rank, now).second) Refresh();
}

void Roster::Refuse(const absl::Status& why) {
  const MutexLock lock(mutex_);
  if (!count_.present.Contains(rank_)) refusal_.Update(why);
}

void Roster::Summon() {
  const MutexLock lock(mutex_);
  summoned_ = std::max(summoned_, answered_);
  Refresh();
}

void Roster::Answer(int64_t number) {
  const MutexLock lock(mutex_);
  if (number <= answered_) return;
  answered_ = number;
  Refresh();
}

int64_t Roster::summoned() const {
  const MutexLock lock(mutex_);
  return summoned_;
}

int64_t Roster::answered() const {
  const MutexLock lock(mutex_);
  return answered_;
}

int64_t Roster::faults() const {
  const MutexLock lock(mutex_);
  return faults_;
}

void Roster::NoteFault() {
  const MutexLock lock(mutex_);
  ++faults_;
  Refresh();
}

absl::Status Roster::OwnStanding() const {
  if (left_.contains(rank_)) {
    return absl::FailedPreconditionError(
        absl::StrCat("rank ", rank_, " has left the job; end its registry"));
  }
  if (!lost_.contains(rank_)) return refusal_;
  return Naming(Members::Range(rank_, 1),
                absl::FailedPreconditionError(absl::StrCat(
                    "the other ranks have counted rank ", rank_,
                    " as lost, and go on without it; end this registry, and join with a new one")));
}

absl::Status Roster::Standing() const {
  const MutexLock lock(mutex_);
  return OwnStanding();
}

absl::Status Roster::Obstacle(const Members& members, bool heed, Instant now) const {
  if (calm_ || members.size() == 1) return absl::OkStatus();
  const MutexLock lock(mutex_);
  COHORT_RETURN_IF_ERROR(OwnStanding());
  std::set<int> gone;
  for (const int rank : std::views::keys(lost_)) {
    if (members.Contains(rank)) gone.insert(rank);
  }
  // The news that a rank has left may overtake the result of its last vote.
  for (const auto& [rank, heard] : left_) {
    if (now - heard >= timing::kSilence && members.Contains(rank)) gone.insert(rank);
  }
  if (!gone.empty()) return LossOf(*Members::Of(std::vector(gone.begin(), gone.end())));
  return heed && *halted_ ? Halted() : absl::OkStatus();
}

uint64_t Roster::digest() const {
  const MutexLock lock(mutex_);
  return digest_;
}

// Clocks differ between machines, so moments travel as ages.
std::string Roster::Encode(Instant now) const {
  const MutexLock lock(mutex_);
  Writer writer;
  writer.Int(founders_).Int(summoned_).Int(faults_).Ranks({joined_.begin(), joined_.end()});
  writer.Ranks(RanksOf(left_));
  for (const auto& [rank, seen] : lost_) writer.Int(rank).Int(absl::ToInt64Nanoseconds(now - seen));
  return writer.Take();
}

void Roster::Merge(std::string_view bytes, Instant now) {
  const MutexLock lock(mutex_);
  Reader reader(bytes);
  founders_ = std::max(founders_, static_cast<int>(reader.Int()));
  summoned_ = std::max(summoned_, reader.Int());
  faults_ = std::max(faults_, reader.Int());
  for (const int rank : reader.Ranks()) joined_.insert(rank);
  for (const int rank : reader.Ranks()) left_.emplace(rank, now);
  while (reader.more()) {
    const int rank = static_cast<int>(reader.Int());
    lost_.emplace(rank, now - absl::Nanoseconds(reader.Int()));
  }
  Refresh();
}

}  // namespace cohort::internal
