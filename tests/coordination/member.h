// What a simulated rank runs in a job that changes its ranks: the library's Lookout and Assembly,
// under the policy of RankChanges::Run. A vote among those with a place stands for the new layout.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "pg/coordination/assembly.h"
#include "pg/coordination/lookout.h"
#include "tests/coordination/program.h"

namespace cohort::test {

class Member {
 public:
  // What the ranks share outside the library.
  struct Surroundings {
    std::vector<int> door;
    bool anyone_admits = false;  // In a healthy job, the others will come to that call too.
  };

  Member(const Scenario& scenario, std::shared_ptr<internal::Transport> transport, PlantedBug bug,
         Instant now);

  bool training() const { return phase_ == kTraining; }
  bool standing_by() const { return phase_ == kStandingBy; }
  bool stopped() const { return phase_ == kStopped; }
  bool admits() const { return phase_ == kAssembling && calls_ && !troubled_; }
  bool wants_to_leave() const { return leaving_; }
  const internal::View& view() const { return membership_.view(); }
  internal::Mailbox& mailbox() const { return *mailbox_; }

  // Gives the end of each try at a change.
  std::optional<absl::Status> Step(Instant now, Surroundings& surroundings);
  void Leave() { leaving_ = true; }

 private:
  enum Phase { kTraining, kStandingBy, kAssembling, kBuilding, kStopped };

  bool NoticesFault(Instant now) const;
  bool keeps_door() const;
  void Begin(Instant now, Surroundings& surroundings);
  std::optional<absl::Status> StepChange(Instant now, Surroundings& surroundings);
  void Fail(Instant now, const absl::Status& failure, Surroundings& surroundings);
  bool Summon();
  void Finish();
  void Stop(Instant now);

  const Scenario& scenario_;
  const PlantedBug bug_;
  const std::shared_ptr<internal::Mailbox> mailbox_;
  internal::Roster& roster_;
  const int rank_;
  internal::Lookout lookout_;
  internal::Membership membership_;
  Phase phase_;
  Members known_;
  std::vector<int> applicants_;
  bool leaving_ = false;

  // Of the change that is under way.
  bool calls_ = false;  // Or else it stands by.
  bool troubled_ = false;
  bool shrinks_ = false;
  std::optional<internal::Attendance> attendance_;
  std::optional<internal::Assembly> assembly_;
};

}  // namespace cohort::test
