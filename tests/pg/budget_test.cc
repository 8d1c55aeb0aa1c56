// Four ranks in one NVLink domain, on a backend whose communicators take two slots each.
#include "nvls/capability.h"
#include "tests/pg/parts.h"

namespace cohort::internal {
namespace {

using testing::HasSubstr;

class SlotBackend : public CollectiveBackend {
 public:
  SlotBackend(bool can_deny, int in_switch) : can_deny_(can_deny), in_switch_(in_switch) {}

  std::shared_ptr<Communicator> NewCommunicator(const CommunicatorSpec&, const MulticastPlan&,
                                                std::shared_ptr<Communicator>) override {
    return nullptr;
  }
  int Slots(SlotUse, int /*local_members*/) const override { return 2; }
  Denial nvls_denial() const override {
    return can_deny_ ? Denial::kByConfig : Denial::kImpossible;
  }
  void ProbeSlots(int wanted, nvls::Probe& probe) const override {
    probe.slots = std::min(wanted, in_switch_);
    if (wanted > in_switch_) probe.failure = nvls::BindFailure::kSlotsExhausted;
  }

 private:
  const bool can_deny_;
  const int in_switch_;
};

const Members kAll = Members::Range(0, 4);

void OnEachBudget(int slots, bool can_deny, int in_switch,
                  const std::function<void(Parts&, int rank)>& body) {
  test::MemoryNetwork network(kAll.size(), /*thread_safe=*/true);
  network.OnEachRank([&](int rank) {
    Parts parts(network.TransportOf(rank), {.nvls = {.slots = slots}});
    parts.backends.UseGpu(std::make_shared<SlotBackend>(can_deny, in_switch));
    parts.budget.Open(kAll, kAll, /*usable=*/true);
    body(parts, rank);
  });
}

// Asks for a communicator of each priority, and tells which bind, as "y" or "n".
absl::StatusOr<std::string> Ask(Parts& parts, const Members& members,
                                const std::vector<int>& priorities, int keep_free = 0) {
  SharedList fresh;
  for (const int priority : priorities) {
    fresh.push_back(parts.table.AddShared({.name = "c" + std::to_string(fresh.size()),
                                           .site = "",
                                           .members = members,
                                           .backend = Backend::kNccl,
                                           .options = {.nvls_priority = priority}},
                                          ""));
  }
  const std::unique_ptr<Call> call = parts.Begin();
  if (absl::Status status = parts.budget.Grant(*call, call->Meet(members), fresh, keep_free);
      !status.ok()) {
    return status;
  }
  std::string binds;
  for (const auto& shared : fresh) binds += shared->binds_multicast() ? 'y' : 'n';
  return binds;
}

TEST(Budget, WhatDoesNotFitLosesNvlsByPriorityAlikeOnAllRanks) {
  OnEachBudget(4, /*can_deny=*/true, 128, [](Parts& parts, int) {
    EXPECT_EQ(Ask(parts, kAll, {1, 0, 2}).value_or("error"), "yny");
    EXPECT_NEAR(parts.budget.Room(), 0, nvls::kSlack);
  });
}

TEST(Budget, WhereNvlsCannotBeDeniedItRefusesAndNamesTheHolders) {
  OnEachBudget(4, /*can_deny=*/false, 128, [](Parts& parts, int) {
    EXPECT_THAT(Ask(parts, kAll, {0, 0}, /*keep_free=*/1).status().message(),
                HasSubstr("Multicast slots that this registry holds"));
    EXPECT_EQ(Ask(parts, kAll, {0, 0}).value_or("error"), "yy");
    EXPECT_TRUE(absl::IsResourceExhausted(Ask(parts, kAll, {0}).status()));
  });
}

TEST(Budget, ALeaseEndsWithItsHolder) {
  OnEachBudget(2, /*can_deny=*/true, 128, [](Parts& parts, int) {
    EXPECT_EQ(Ask(parts, kAll, {0}).value_or("error"), "y");
    EXPECT_EQ(Ask(parts, kAll, {0}).value_or("error"), "n");
    parts.releaser.AbortUnused(*parts.Begin(), absl::AbortedError("a test"));
    EXPECT_EQ(Ask(parts, kAll, {0}).value_or("error"), "y");
  });
}

TEST(Budget, HalvesThatNeverMeetStayWithinItTogether) {
  OnEachBudget(8, /*can_deny=*/true, 128, [](Parts& parts, int rank) {
    EXPECT_EQ(Ask(parts, Members::Range(rank / 2 * 2, 2), {2, 1, 0}).value_or("error"), "yyn");
    EXPECT_EQ(Ask(parts, kAll, {0}).value_or("error"), "n");
  });
}

TEST(Budget, AProbeThatFindsFewerSlotsLowersIt) {
  OnEachBudget(128, /*can_deny=*/true, /*in_switch=*/3, [](Parts& parts, int) {
    EXPECT_EQ(Ask(parts, kAll, {1, 0}).value_or("error"), "yn");
    EXPECT_NEAR(parts.budget.Room(), 0.25, nvls::kSlack);
  });
}

}  // namespace
}  // namespace cohort::internal
