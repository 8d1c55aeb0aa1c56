#include "pg/coordination/store/handshake.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/deadline.h"
#include "pg/coordination/errors.h"
#include "topology/members.h"

namespace cohort::internal {
namespace {

constexpr int kFanOut = 8;
// Once a wait has grown long, each turn also looks for this many ranks, so a timeout can name some.
constexpr int kProbesPerTurn = 4;
constexpr absl::Duration kLongWait = absl::Milliseconds(50);

// What a rank tells its parent.
constexpr char kJoined[] = "joined";
constexpr char kReady[] = "ready";  // So have all ranks below it.

// The keys, by who writes them:
//   PREFIX/hello/R     R: its nonce
//   PREFIX/welcome/R   R's parent: that nonce, the size and the session
//   SESSION/state/R    R: kJoined, then kReady
//   SESSION/go/R       R's parent: all ranks are ready
class Greeter {
 public:
  Greeter(KeyValueStore& store, const std::string& prefix, int rank, int size, Clock& clock)
      : store_(store), clock_(clock), prefix_(prefix), rank_(rank), size_(size), cursor_(rank) {}

  absl::StatusOr<std::unique_ptr<StoreInbox>> Run(Instant deadline) {
    absl::Status status = Wait(deadline);
    if (status.ok()) status = ReleaseChildren();
    if (!status.ok()) Leave().IgnoreError();
    status.Update(store_.Delete(Shared("hello", rank_)));
    status.Update(store_.Delete(Shared("welcome", rank_)));
    if (!status.ok()) return status;
    return std::move(inbox_);
  }

 private:
  struct Child {
    int rank;
    std::string nonce = {};  // The one that was answered last.
    std::string state = {};
    int64_t answered_in_turn = 0;
  };

  std::string Shared(std::string_view kind, int rank) const {
    return absl::StrCat(prefix_, "/", kind, "/", rank);
  }
  std::string Private(std::string_view kind, int rank) const {
    return absl::StrCat(inbox_->session(), "/", kind, "/", rank);
  }

  absl::Status Wait(Instant deadline) {
    const Instant start = clock_.Now();
    COHORT_RETURN_IF_ERROR(store_.Set(Shared("hello", rank_), nonce_));
    if (rank_ == 0) COHORT_RETURN_IF_ERROR(Join(absl::StrCat(prefix_, "/", nonce_)));
    while (true) {
      if (rank_ != 0) {
        COHORT_ASSIGN_OR_RETURN(const bool released, HearParent());
        if (released) return store_.Delete(Private("go", rank_));
      }
      if (inbox_ != nullptr && !ready_) COHORT_RETURN_IF_ERROR(ServeChildren());
      if (rank_ == 0 && ready_) return absl::OkStatus();
      const Instant now = clock_.Now();
      if (now >= deadline) return Timeout(Deadline(start, deadline - start), now);
      ++turns_;
      if (now - start > kLongWait) COHORT_RETURN_IF_ERROR(Probe());
      clock_.SleepFor(std::min(PollPause(now - start), deadline - now));
    }
  }

  // Whether all ranks are ready. A new welcome means that the parent gave up and started again,
  // unless it has released this rank first and is on to its next lifetime: hence the order.
  absl::StatusOr<bool> HearParent() {
    COHORT_ASSIGN_OR_RETURN(const auto welcome, store_.Get(Shared("welcome", rank_)));
    if (ready_) {
      COHORT_ASSIGN_OR_RETURN(const auto go, store_.Get(Private("go", rank_)));
      if (go) return true;
    }
    if (!welcome) return false;
    std::string_view text = *welcome;
    if (!absl::ConsumePrefix(&text, nonce_)) return false;
    if (!absl::ConsumePrefix(&text, absl::StrCat(size_, " "))) {
      return absl::InvalidArgumentError(absl::StrCat(
          "rank ", rank_, " gave StoreBootstrap the size ", size_, " and rank ", Parent(), " gave ",
          text.substr(0, text.find(' ')), "; all must give the same"));
    }
    if (inbox_ == nullptr || inbox_->session() != text) {
      COHORT_RETURN_IF_ERROR(Leave());
      COHORT_RETURN_IF_ERROR(Join(std::string(text)));
    }
    return false;
  }

  int Parent() const { return (rank_ - 1) / kFanOut; }

  absl::Status Join(std::string session) {
    inbox_ = std::make_unique<StoreInbox>(store_, std::move(session), rank_);
    const int64_t first = int64_t{rank_} * kFanOut + 1;
    for (int64_t child = first; child < std::min<int64_t>(first + kFanOut, size_); ++child) {
      children_.push_back({static_cast<int>(child)});
    }
    COHORT_RETURN_IF_ERROR(inbox_->Open());
    if (rank_ == 0 || children_.empty()) return absl::OkStatus();
    return store_.Set(Private("state", rank_), kJoined);
  }

  absl::Status Leave() {
    if (inbox_ == nullptr) return absl::OkStatus();
    for (const Child& child : children_) {
      if (child.nonce.empty() || !child.state.empty()) continue;
      COHORT_RETURN_IF_ERROR(store_.Delete(Shared("welcome", child.rank)));
    }
    COHORT_RETURN_IF_ERROR(store_.Delete(Private("state", rank_)));
    COHORT_RETURN_IF_ERROR(inbox_->Close());
    inbox_ = nullptr;
    children_.clear();
    ready_ = false;
    return absl::OkStatus();
  }

  absl::Status ServeChildren() {
    bool all_ready = true;
    for (Child& child : children_) {
      if (child.state != kReady) COHORT_RETURN_IF_ERROR(Serve(child));
      all_ready = all_ready && child.state == kReady;
    }
    ready_ = all_ready;
    return ready_ && rank_ != 0 ? store_.Set(Private("state", rank_), kReady) : absl::OkStatus();
  }

  // A hello may be a dead job's, so each new one is answered until the child shows up in the
  // session.
  absl::Status Serve(Child& child) {
    if (!child.nonce.empty()) {
      COHORT_ASSIGN_OR_RETURN(const auto state, store_.Get(Private("state", child.rank)));
      if (state) child.state = *state;
      if (child.state == kReady) return store_.Delete(Private("state", child.rank));
    }
    COHORT_ASSIGN_OR_RETURN(const auto hello, store_.Get(Shared("hello", child.rank)));
    if (!hello || *hello == child.nonce) return absl::OkStatus();
    child.nonce = *hello;
    child.answered_in_turn = turns_;
    return store_.Set(Shared("welcome", child.rank),
                      absl::StrCat(child.nonce, size_, " ", inbox_->session()));
  }

  absl::Status ReleaseChildren() {
    for (const Child& child : children_) {
      COHORT_RETURN_IF_ERROR(store_.Set(Private("go", child.rank), "go"));
    }
    return absl::OkStatus();
  }

  // Goes round the ranks once, then round those that were missing. One that was seen stays seen,
  // since a rank takes its hello away when it gives up.
  absl::Status Probe() {
    for (int i = 0; i < kProbesPerTurn; ++i) {
      if (probed_ < size_) {
        ++probed_;
        cursor_ = (cursor_ + 1) % size_;
      } else if (missing_.empty()) {
        break;
      } else {
        const auto next = missing_.upper_bound(cursor_);
        cursor_ = next != missing_.end() ? next->first : missing_.begin()->first;
      }
      COHORT_ASSIGN_OR_RETURN(const auto hello, store_.Get(Shared("hello", cursor_)));
      if (hello) {
        missing_.erase(cursor_);
      } else {
        missing_[cursor_] = clock_.Now();
      }
    }
    return absl::OkStatus();
  }

  // Names only ranks that were just seen to be missing, or have long left a welcome unanswered.
  absl::Status Timeout(const Deadline& deadline, Instant now) {
    for (const Child& child : children_) {
      const bool waited =
          child.nonce.empty() || turns_ - child.answered_in_turn >= timing::kLooksInBound;
      if (!child.state.empty()) {
        missing_.erase(child.rank);
      } else if (waited) {
        missing_[child.rank] = now;
      }
    }
    std::vector<int> ranks;
    for (const auto& [rank, looked] : missing_) {
      if (now - looked <= deadline.answer_bound()) ranks.push_back(rank);
    }
    COHORT_ASSIGN_OR_RETURN(const Members absent, Members::Of(ranks));
    std::string who = RanksText(absent);
    if (absent.empty()) {
      who = absl::StrCat(
          "the store is slow, or ",
          inbox_ == nullptr ? absl::StrCat("rank ", Parent(), " or one above it") : "some ranks");
    }
    return AbsenceError(
        absl::StrCat(who, " did not come to the store in time; check that all ", size_,
                     " ranks call Registry::Create with the same store and the prefix \"", prefix_,
                     "\""),
        absent);
  }

  KeyValueStore& store_;
  Clock& clock_;
  const std::string& prefix_;
  const int rank_;
  const int size_;
  const std::string nonce_ = RandomName();

  std::unique_ptr<StoreInbox> inbox_;  // Null until this rank has a session.
  std::vector<Child> children_;
  bool ready_ = false;

  int cursor_;
  int probed_ = 0;
  int64_t turns_ = 0;
  std::map<int, Instant> missing_;  // And when each was last looked for.
};

}  // namespace

absl::StatusOr<std::unique_ptr<StoreInbox>> Handshake(KeyValueStore& store,
                                                      const std::string& prefix, int rank, int size,
                                                      Instant deadline, Clock& clock) {
  return Greeter(store, prefix, rank, size, clock).Run(deadline);
}

std::string RandomName() {
  std::random_device random;
  std::string name;
  for (int i = 0; i < 3; ++i) absl::StrAppend(&name, absl::Hex(random(), absl::kZeroPad8));
  return name;
}

absl::Duration PollPause(absl::Duration quiet) {
  return std::clamp(quiet / 8, absl::Microseconds(50), absl::Milliseconds(50));
}

}  // namespace cohort::internal
