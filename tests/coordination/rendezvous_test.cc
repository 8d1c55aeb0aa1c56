// Ranks are stepped in turn on one thread, and their packets arrive at once.
#include <deque>

#include "pg/coordination/attendance.h"
#include "pg/coordination/errors.h"
#include "tests/coordination/network.h"
#include "tests/support/matchers.h"

namespace cohort::internal {
namespace {

using test::Fails;

class RendezvousTest : public testing::Test {
 protected:
  static constexpr int kRanks = 6;
  static constexpr absl::Duration kTimeout = absl::Seconds(10);

  struct Voter {
    Attendance attendance;
    std::optional<absl::Status> result = std::nullopt;
  };

  RendezvousTest() {
    for (const auto& link : network_.links) mailboxes_.push_back(std::make_shared<Mailbox>(link));
  }

  Attendance Enter(int rank, const std::string& call, Caller::Kind kind) const {
    return {mailboxes_[rank], {call, kind, Deadline(network_.now, kTimeout)}};
  }

  void Vote(const Members& who, const Members& over, const std::string& call = "Initialize",
            Caller::Kind kind = Caller::kExclusive) {
    for (const int rank : who.ToVector()) {
      Attendance& attendance = voters_.emplace_back(Enter(rank, call, kind)).attendance;
      attendance.StartVote(network_.now, {attendance.Meet(network_.now, over, call)},
                           attendance.NewBallot(), absl::OkStatus(), {});
    }
  }

  void RunFor(absl::Duration time) {
    for (const Instant end = network_.now + time; network_.now < end;) {
      network_.now = network_.now + absl::Milliseconds(20);
      for (Voter& voter : voters_) {
        if (voter.result) continue;
        const auto result = voter.attendance.StepVote(network_.now, absl::OkStatus());
        if (result) voter.result = result->status();
      }
    }
  }

  // Ends all calls. They must have had the same result.
  absl::Status Result() {
    const std::deque<Voter> voters = std::exchange(voters_, {});
    for (const Voter& voter : voters) EXPECT_EQ(voter.result, voters[0].result);
    return voters[0].result.value_or(absl::UnknownError("still waiting"));
  }

  const Members all_ = Members::Range(0, kRanks);
  const test::Scenario scenario_{.size = kRanks,
                                 .store_call = std::vector(kRanks, absl::Duration())};
  test::Network network_{scenario_};
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;
  std::deque<Voter> voters_;
};

TEST_F(RendezvousTest, AVoteCostsTwoMessagesOnEachEdgeAndLeavesNothing) {
  Vote(all_, all_);
  RunFor(absl::Seconds(1));
  EXPECT_OK(Result());
  int64_t sent_and_received = 0;
  for (const auto& mailbox : mailboxes_) {
    sent_and_received += mailbox->traffic().messages;
    EXPECT_EQ(mailbox->unfinished(), 0);
  }
  EXPECT_EQ(sent_and_received, 2 * 2 * (kRanks - 1));
}

TEST_F(RendezvousTest, ARankThatWasFoundSilentButComesBeforeTheDeadlineIsInTime) {
  Vote(Members::Range(1, 5), all_);
  RunFor(kTimeout - absl::Milliseconds(200));
  Vote(Members::Range(0, 1), all_);
  RunFor(absl::Milliseconds(200));
  EXPECT_OK(Result());
}

TEST_F(RendezvousTest, AnAbsentRankIsNamedAndLaterPassesOverWhatItMissed) {
  Vote(Without(all_, Members::Range(1, 1)), all_);
  RunFor(kTimeout + timing::kGiveUp);
  EXPECT_EQ(AbsentRanks(Result()).ToString(), "1");
  ASSERT_OK(mailboxes_[1]->Fetch(""));
  EXPECT_EQ(mailboxes_[1]->counted_lost().ToString(), "1");
  Vote(all_, all_);
  RunFor(absl::Seconds(1));
  EXPECT_OK(Result());
  EXPECT_TRUE(mailboxes_[1]->counted_lost().empty());
}

TEST_F(RendezvousTest, ARankThatIsLostWhileItWaitsIsNamedToo) {
  Vote(Members::Range(0, 5), all_);
  RunFor(kTimeout / 2);
  voters_.pop_front();
  RunFor(kTimeout);
  EXPECT_EQ(AbsentRanks(Result()).ToString(), "0, 5");
}

TEST_F(RendezvousTest, ARankInAnotherCallIsLateAndNotLost) {
  Vote(Members::Range(0, 5), all_);
  RunFor(absl::Seconds(2));
  Vote(Members::Range(5, 1), Members::Range(4, 2), "AgreeOnReplay", Caller::kAside);
  RunFor(kTimeout - absl::Seconds(1));
  voters_.pop_back();
  const absl::Status status = Result();
  EXPECT_TRUE(Fails(status, {"rank 5 came late (rank 5 was in AgreeOnReplay)"}));
  EXPECT_TRUE(AbsentRanks(status).empty());
}

TEST_F(RendezvousTest, RanksThatWaitForEachOtherInDifferentCallsAreToldAtOnce) {
  Vote(Members::Range(0, 5), all_);
  Vote(Members::Range(5, 1), all_, "Destroy");
  RunFor(absl::Seconds(1));
  EXPECT_TRUE(Fails(Result(), {"ranks disagree", "Initialize", "Destroy"}));
}

}  // namespace
}  // namespace cohort::internal
