// A call has one deadline. Peers sleep, which no load can shorten, so each case goes by outcomes.
#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;

TEST_F(Simulated, LazyGroupsThatARegistrationMakesShareItsDeadline) {
  for (const bool window : {false, true}) {
    if (window) {
      Restart({.deadline = kShortDeadline, .lazy = true});
    } else {
      START(2, {.deadline = kShortDeadline, .lazy = true});
    }
    std::vector<Group> groups(2);
    for (Group& group : groups) {
      ASSERT_OK_AND_ASSIGN(group, registry_->NewGroup({0, 1}));
    }
    Meet();
    if (Rank() == 0) {
      const auto attachment = window ? registry_->RegisterWindow(groups, in(), kBufferBytes)
                                     : registry_->RegisterBuffer(groups, in(), kBufferBytes);
      EXPECT_TRUE(Fails(attachment, {"DEADLINE_EXCEEDED", "the first use"}));
    }
    // Each comes well within a deadline of the one before.
    for (size_t i = 0; Rank() == 1 && i < groups.size(); ++i) {
      absl::SleepFor(kShortDeadline * 0.65);
      if (!groups[i].nccl().ok()) break;
    }
    Meet();
    registry_->Abort();
  }
}

TEST_F(Anywhere, ACallCanHaveAShorterOrALongerDeadlineOfItsOwn) {
  START(2, {.deadline = kShortDeadline});
  if (Rank() == 1) absl::SleepFor(2 * kShortDeadline);
  {
    const ScopedDeadline longer(absl::Minutes(1));
    EXPECT_OK(registry_->Initialize({.tp = 2}));
  }
  EXPECT_EQ(ScopedDeadline::Left(), std::nullopt);

  Restart({.deadline = absl::Hours(1)});
  if (Rank() == 0) {
    const ScopedDeadline shorter(kShortDeadline);
    const ScopedDeadline inner(absl::Hours(1));
    EXPECT_EQ(AbsentRanks(registry_->RollCall()).ToString(), "1");
    // The next call has what is left, which is nothing.
    EXPECT_LE(ScopedDeadline::Left(), absl::ZeroDuration());
    EXPECT_TRUE(Fails(registry_->Initialize({.tp = 2}), {"DEADLINE_EXCEEDED"}));
  }
  Meet();
}

}  // namespace
}  // namespace cohort::test
