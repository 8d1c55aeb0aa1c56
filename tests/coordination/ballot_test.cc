#include "pg/coordination/ballot.h"

#include <functional>

#include "tests/support/matchers.h"

namespace cohort::internal {
namespace {

using test::Fails;

// Each rank's ballot goes over the wire, as in a vote.
Ballot Merged(int ranks, const std::function<void(int rank, Ballot&)>& fill) {
  Ballot all(0);
  fill(0, all);
  for (int rank = 1; rank < ranks; ++rank) {
    Ballot one(rank);
    fill(rank, one);
    all.Merge(Ballot::Decode(one.Encode()));
  }
  return Ballot::Decode(all.Encode());
}

TEST(Ballot, PledgesBalanceOnlyIfAllMembersOfEachGroupMakeTheSame) {
  // Two groups of four. Bit r of `odd` makes rank r pledge another token, or none.
  for (const bool silent : {false, true}) {
    for (int odd = 0; odd < 1 << 8; ++odd) {
      const Ballot all = Merged(8, [&](int rank, Ballot& ballot) {
        const bool differs = (odd >> rank & 1) != 0;
        if (differs && silent) return;
        ballot.Pledge("held", differs ? 8 : 7, Members::Range(rank / 4 * 4, 4));
      });
      EXPECT_EQ(all.Balanced("held"), (odd & 15) % 15 == 0 && (odd >> 4) % 15 == 0) << odd;
    }
  }
}

TEST(Ballot, FindsTheLargestAndSmallestNumber) {
  const Ballot all = Merged(4, [](int rank, Ballot& ballot) {
    ballot.Require("tp", "2");
    ballot.Max("most", rank);
    ballot.Min("least", rank - 1);
  });
  EXPECT_OK(all.Outcome("Initialize"));
  EXPECT_EQ(all.MaxOf("most"), 3);
  EXPECT_EQ(all.MinOf("least"), -1);
  EXPECT_EQ(all.MaxOf("other"), std::nullopt);
}

TEST(Ballot, SaysWhoHoldsWhichValue) {
  const Ballot all = Merged(4, [](int rank, Ballot& ballot) {
    if (rank != 2) ballot.Require("tp", rank == 3 ? "4" : "2");
  });
  EXPECT_TRUE(Fails(all.Outcome("Initialize"),
                    {"tp is 2 on ranks 0-1 but 4 on rank 3 but unset on rank 2"}));
}

TEST(Ballot, TheEarliestFailureStandsUnlessTheCallsDiffer) {
  for (const bool calls_differ : {false, true}) {
    const Ballot all = Merged(4, [&](int rank, Ballot& ballot) {
      ballot.Require(Ballot::kCall, calls_differ && rank == 1 ? "WarmUp" : "Destroy");
      if (rank > 0) ballot.Fail(absl::InternalError("broken"), rank == 2 ? 1 : 5);
    });
    EXPECT_TRUE(Fails(all.Outcome("Destroy"),
                      {calls_differ ? "WarmUp on rank 1" : "Destroy failed on rank 2: broken"}));
  }
}

TEST(Ballot, ItsSizeDoesNotGrowWithTheVoters) {
  const auto bytes = [](int ranks) {
    const auto differ = [](int rank, Ballot& ballot) { ballot.Require("a", std::to_string(rank)); };
    return Merged(ranks, differ).Encode().size();
  };
  EXPECT_LE(bytes(1000), bytes(10) + 2);
}

}  // namespace
}  // namespace cohort::internal
