// The last rank is lost in three ways. The others find out in time, and go on without it.
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "absl/time/clock.h"
#include "pg/mpi.h"
#include "tests/ends/sum.h"
#include "tests/support/mpi_main.h"

namespace cohort::test {
namespace {

class LostRank : public testing::Test {
 protected:
  void SetUp() override {
    // A process's first communicator can take longer than the tests' deadline.
    if (patient_ == nullptr) {
      ASSERT_OK_AND_ASSIGN(patient_, Create(absl::Minutes(1)));
      ASSERT_OK_AND_ASSIGN(const Group first, patient_->Default());
      ASSERT_OK(CheckSum(*patient_, first));
    }
    MPI_Bcast(&lost_process_, 1, MPI_INT, lost_[0], MPI_COMM_WORLD);
    ASSERT_OK_AND_ASSIGN(registry_, Create(deadline_));
    ASSERT_OK_AND_ASSIGN(all_, registry_->Default());
    ASSERT_OK(CheckSum(*registry_, all_));
  }

  void TearDown() override {
    if (IsSkipped()) return;
    if (Rank() == 0) kill(lost_process_, SIGCONT);
    Barrier();
    if (registry_ == nullptr) return;
    const Report report = registry_->Abort();
    EXPECT_TRUE(report.clean()) << report.ToString();
  }

  static void TearDownTestSuite() { patient_.reset(); }

  static absl::StatusOr<std::unique_ptr<Registry>> Create(absl::Duration deadline) {
    return Registry::Create(MpiBootstrap(MPI_COMM_WORLD),
                            {.backend = Backend::kNccl, .deadline = deadline});
  }

  bool is_lost() const { return lost_.Contains(Rank()); }

  // Runs a call that must fail by the deadline plus 2 s.
  absl::Status FailsInTime(const char* what, const std::function<absl::Status()>& call) const {
    const absl::Time began = absl::Now();
    absl::Status status = call();
    const absl::Duration took = absl::Now() - began;
    std::cout << absl::StrCat("rank ", Rank(), ": ", what, " took ", absl::FormatDuration(took),
                              " with a deadline of ", absl::FormatDuration(deadline_), ": ",
                              status.message(), "\n")
              << std::flush;
    EXPECT_FALSE(status.ok());
    EXPECT_LT(took, deadline_ + absl::Seconds(2));
    return status;
  }

  void ShrinkAndSum() {
    ASSERT_OK_AND_ASSIGN(const Group survivors, registry_->Shrink(all_, lost_));
    EXPECT_EQ(survivors.members(), Members::Range(0, Size() - 1));
    EXPECT_OK(CheckSum(*registry_, survivors));
    const Report report = registry_->Release({survivors});
    EXPECT_OK(report.forced);
    EXPECT_TRUE(report.clean()) << report.ToString();
  }

  static inline std::unique_ptr<Registry> patient_;
  const absl::Duration deadline_ = absl::Seconds(platform() == Platform::kGpu ? 4 : 3);
  const Members lost_ = Members::Range(Size() - 1, 1);
  pid_t lost_process_ = getpid();
  std::unique_ptr<Registry> registry_;
  Group all_;
};

TEST_F(LostRank, Frozen) {
  Barrier();
  if (is_lost()) {
    std::raise(SIGSTOP);
    return;
  }
  const absl::Status forced = FailsInTime("a teardown", [&] {
    const Report report = registry_->Release({all_});
    EXPECT_TRUE(report.clean()) << report.ToString();
    return report.forced;
  });
  EXPECT_EQ(AbsentRanks(forced), lost_);
  ShrinkAndSum();
}

TEST_F(LostRank, MissingFromACollective) {
  if (is_lost()) return;
  // The sum's buffer cannot be freed before the stuck kernel has ended, so this times that too.
  FailsInTime("a collective", [&] { return CheckSum(*registry_, all_); }).IgnoreError();
  // The watchdog's abort would interrupt the roll call; this one waits for it.
  EXPECT_TRUE(registry_->Abort().clean());
  EXPECT_EQ(AbsentRanks(FailsInTime("a roll call", [&] { return registry_->RollCall(); })), lost_);
  ShrinkAndSum();
}

TEST_F(LostRank, NeverJoins) {
  if (is_lost()) return;
  EXPECT_EQ(AbsentRanks(FailsInTime("Initialize", [&] { return registry_->Initialize({}); })),
            lost_);
  ShrinkAndSum();
}

}  // namespace
}  // namespace cohort::test
