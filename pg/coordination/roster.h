#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/clock.h"
#include "base/mutex.h"
#include "topology/members.h"

namespace cohort::internal {

// What a rank has heard of the job: who has joined, who has gone, and whether anyone has called for
// a recovery. Nothing is ever taken back, so ranks that pass their rosters on come to the same one,
// in whatever order they hear. Thread-safe.
class Roster {
 public:
  struct Count {
    Members present;
    int64_t age = 0;  // How many have joined or gone.
  };

  // `founders` is how many ranks Create met. It is 0 for a joiner, which knows of nobody.
  Roster(int rank, int founders);

  Count count() const;
  Members present() const { return count().present; }
  Members lost() const;
  // Whether a rank was here and is no more.
  bool IsGone(int rank) const;
  // One more than the highest rank that there has been.
  int size() const;
  // How many ranks have been here and were not lost.
  int never_lost() const;
  // The earliest of the last signs of life of those among `ranks` that are gone.
  Instant LastSeen(const Members& ranks) const;

  void Admit(int rank);
  void Name(int rank, Instant last_seen);
  // For a rank that goes in good order.
  void Dismiss(int rank, Instant now);
  // Tells a joiner why it will not be admitted.
  void Refuse(const absl::Status& why);

  // A summons calls all ranks to Recover. Each has a number, and stands until a higher one has been
  // given to Answer.
  void Summon();
  void Answer(int64_t number);
  int64_t summoned() const;
  int64_t answered() const;
  // True while one stands.
  std::shared_ptr<const std::atomic<bool>> halted() const { return halted_; }
  static absl::Status Halted();

  // Rises on all ranks when any notes a fault.
  int64_t faults() const;
  void NoteFault();

  // Not OK if this rank has been counted out, has left or has been refused.
  absl::Status Standing() const;
  // Why these ranks can never meet, if they cannot. A standing summons counts if they `heed` it.
  absl::Status Obstacle(const Members& members, bool heed, Instant now) const;

  // Equal for equal rosters.
  uint64_t digest() const;
  std::string Encode(Instant now) const;
  void Merge(std::string_view bytes, Instant now);

 private:
  void Refresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status OwnStanding() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int rank_;
  const std::shared_ptr<std::atomic<bool>> halted_ = std::make_shared<std::atomic<bool>>(false);
  std::atomic<bool> calm_ = true;  // While nobody has gone and no summons stands.
  mutable Mutex mutex_;
  int founders_ ABSL_GUARDED_BY(mutex_);
  std::set<int> joined_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Instant> lost_ ABSL_GUARDED_BY(mutex_);  // With the last sign of life.
  std::map<int, Instant> left_ ABSL_GUARDED_BY(mutex_);  // With when this rank heard of it.
  int64_t summoned_ ABSL_GUARDED_BY(mutex_) = -1;
  int64_t answered_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t faults_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  Count count_ ABSL_GUARDED_BY(mutex_);
  uint64_t digest_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Says that these ranks are lost, and what to do.
absl::Status LossOf(const Members& ranks);

}  // namespace cohort::internal
