#include "base/deadline.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace cohort::internal {

Deadline::Deadline(Instant began, absl::Duration timeout)
    : began_(began),
      timeout_(timeout),
      vote_(began + timeout),
      work_(vote_ - std::min(timeout / 8, timing::kLongestVote)),
      roll_call_(vote_ + timing::kGiveUp),
      abort_(vote_ + timing::kOverrun),
      answer_bound_(
          std::clamp(timeout / 5, timing::kShortestAnswerBound, timing::kLongestAnswerBound)) {}

Instant Deadline::GiveUpFrom(Instant now) const {
  return now < roll_call_ + timing::kInFlight ? roll_call_
                                              : std::min(now + timing::kGiveUp, abort_);
}

Instant Deadline::AbortFrom(Instant now) const {
  return std::clamp(abort_, now + timing::kShortestAbort, now + timing::kLongestAbort);
}

absl::Status Deadline::CheckWork(Instant now, std::string_view busy) const {
  if (now < work_) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat("it was still ", busy, " at the deadline of ", absl::FormatDuration(timeout_)));
}

// Late, and not while rounds get on, since its messages compete with theirs. But early enough to
// search past lost ranks, wait out the bound, and report up a tree of several levels.
Instant Deadline::RollCallFrom(Instant progressed, absl::Duration store_call) const {
  const Instant earliest = vote_ - (4 * answer_bound_ + 500 * store_call);
  const Instant latest = vote_ - 3 * answer_bound_ / 2;
  return std::max(began_ + timeout_ / 4, std::clamp(progressed + timeout_ / 4, earliest, latest));
}

}  // namespace cohort::internal
