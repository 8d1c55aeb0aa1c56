#include "tests/pg/parts.h"

namespace cohort::internal {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class LedgerTest : public testing::Test {
 protected:
  std::shared_ptr<Thing> Enrol(std::string name, Resources needs = {}, uint64_t key = 0) {
    auto thing = std::make_shared<Thing>(std::move(name));
    EXPECT_OK(ledger_->Enrol(thing, std::move(needs), key));
    return thing;
  }

  const std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
};

TEST_F(LedgerTest, AClaimBringsAllThatNeedsItOldestFirstAndOnce) {
  const auto root = Enrol("root");
  const auto other = Enrol("other");
  const auto child = Enrol("child", {root});
  Enrol("of both", {other, child, root});
  EXPECT_THAT(Names(ledger_->Claim({child, root})), ElementsAre("root", "child", "of both"));
  EXPECT_THAT(Names(ledger_->Live<Thing>()), ElementsAre("other"));
  EXPECT_THAT(ledger_->UsersOf(*other), IsEmpty());
  EXPECT_THAT(Names(ledger_->ClaimAll()), ElementsAre("other"));
  EXPECT_EQ(ledger_->Present<Thing>().size(), 4);
}

TEST_F(LedgerTest, NothingCanComeToNeedWhatIsClaimed) {
  const auto root = Enrol("root");
  ledger_->Claim({root});
  EXPECT_TRUE(IsStale(ledger_->Enrol(std::make_shared<Thing>("late"), {root})));
  EXPECT_EQ(ledger_->Inventory().size(), 1);
}

TEST_F(LedgerTest, WhatIsClaimedIsUsableOnlyInsideAReleaseAndUntilItIsGone) {
  const auto thing = Enrol("thing");
  ledger_->Claim({thing});
  EXPECT_TRUE(IsStale(thing->Usable()));
  const Resource::Releasing releasing(ledger_.get());
  EXPECT_OK(thing->Usable());
  EXPECT_EQ(ledger_->Live<Thing>().size(), 1);
  ledger_->Remove(*thing, Report::kReleased, "Destroy");
  EXPECT_THAT(thing->Usable().message(), testing::HasSubstr("released by Destroy"));
  EXPECT_THAT(ledger_->Inventory(), IsEmpty());
}

TEST_F(LedgerTest, FindsByTypeAndKey) {
  const auto first = Enrol("first", {}, 7);
  const auto second = Enrol("second", {}, 3);
  const auto third = Enrol("third", {}, 7);
  EXPECT_OK(ledger_->Enrol(std::make_shared<Scope>(nullptr), {}, 7));
  EXPECT_THAT(Names(ledger_->Live<Thing>()), ElementsAre("first", "second", "third"));
  EXPECT_THAT(Names(ledger_->Live<Thing>(7)), ElementsAre("first", "third"));
  EXPECT_EQ(ledger_->Newest<Thing>(7), third);
  ledger_->Claim({third});
  EXPECT_EQ(ledger_->Newest<Thing>(7), first);
  ledger_->SetKey(*second, 7);
  EXPECT_EQ(ledger_->Newest<Thing>(7), second);
  EXPECT_EQ(ledger_->Newest<Thing>(3), nullptr);
}

TEST_F(LedgerTest, ALeaseCountsOnceAndUntilItsLastHolderIsGone) {
  const auto one = Enrol("one");
  const auto two = Enrol("two");
  ledger_->Lease(*one, {.slots = 2, .members = 4});
  ledger_->ShareLeases(*one, *two);
  EXPECT_EQ(ledger_->SlotsHeld(), 0.5);
  ledger_->ClaimAll();
  ledger_->Remove(*one, Report::kReleased, "");
  EXPECT_EQ(ledger_->MarkStranded(*two, "stuck", "").slots, 2);
  EXPECT_EQ(ledger_->SlotsHeld(), 0.5);
  ledger_->Remove(*two, Report::kReleased, "");
  EXPECT_EQ(ledger_->SlotsHeld(), 0);
}

TEST_F(LedgerTest, WhatIsStrandedGoesIfItsWorkSucceedsAfterAll) {
  for (const bool succeeds : {true, false}) {
    const auto thing = Enrol("thing");
    const auto go = std::make_shared<Signal>();
    const auto work = WorkerPool().Start("releasing", [=] {
      go->WaitPast(0);
      return succeeds ? absl::OkStatus() : absl::InternalError("it failed late");
    });
    ledger_->Claim({thing});
    ledger_->MarkStranded(*thing, "stuck", "Destroy", work);
    EXPECT_EQ(ledger_->Inventory().size(), 1);
    go->Notify();
    work->Wait(Instant::Never());
    EXPECT_EQ(ledger_->Inventory().size(), succeeds ? 0 : 1);
  }
  EXPECT_EQ(ledger_->Inventory().at(0).detail, "it failed late");
}

TEST_F(LedgerTest, ALeftoverThatStaysForGoodIsInOneReportAndEveryInventory) {
  Enrol("held");
  ledger_->AddLeftover({"multicast-slot", "tp", "NCCL keeps it"});
  EXPECT_EQ(ledger_->Remainder({}, /*only_stranded=*/true).size(), 1);
  EXPECT_THAT(ledger_->Remainder({}, /*only_stranded=*/true), IsEmpty());
  EXPECT_EQ(ledger_->Remainder({}, /*only_stranded=*/false).size(), 1);
  EXPECT_EQ(ledger_->Inventory().size(), 2);
}

}  // namespace
}  // namespace cohort::internal
