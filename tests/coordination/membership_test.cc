#include "pg/coordination/membership.h"

#include "tests/support/matchers.h"

namespace cohort::internal {
namespace {

// The first vote on a view, in which `voters` take part. Gives what the first of them prepares.
View PrepareAmong(const std::vector<Membership*>& voters, const Members& members) {
  Ballot all(0);
  for (const Membership* voter : voters) voter->Propose(members, all);
  return voters[0]->Prepare(members, all);
}

TEST(Membership, TheNumberStaysWhileNothingChanges) {
  Membership one(Members::Range(0, 2));
  Membership other = one;
  EXPECT_EQ(PrepareAmong({&one, &other}, one.members()).number, 0);
  EXPECT_TRUE(one.in_doubt().empty());
}

TEST(Membership, ANewViewOutnumbersAllThatAnyMemberHasSeen) {
  Membership left_out(Members::Range(0, 3));
  Membership went_on = left_out;
  went_on.Commit(PrepareAmong({&went_on}, Members::Range(0, 2)));
  PrepareAmong({&went_on}, Members::Range(0, 1));
  const View again = PrepareAmong({&left_out, &went_on}, Members::Range(0, 3));
  EXPECT_EQ(again.number, 3);
  went_on.Commit(again);
  EXPECT_TRUE(went_on.in_doubt().empty());
}

TEST(Membership, OfTwoDisjointSetsAtMostOneIsAQuorum) {
  const Membership membership(Members::Range(0, 6));
  for (int mask = 0; mask < 64; ++mask) {
    std::vector<int> sides[2];
    for (int rank = 0; rank < 6; ++rank) sides[mask >> rank & 1].push_back(rank);
    EXPECT_NE(membership.IsQuorum(*Members::Of(sides[0])),
              membership.IsQuorum(*Members::Of(sides[1])));
  }
}

TEST(Membership, AQuorumMustHoldOneOfAViewInDoubtToo) {
  Membership membership(Members::Range(0, 5));
  EXPECT_TRUE(membership.IsQuorum(Members::Range(2, 3)));
  PrepareAmong({&membership}, Members::Range(0, 3));
  EXPECT_FALSE(membership.IsQuorum(Members::Range(2, 3)));
  EXPECT_TRUE(membership.IsQuorum(Members::Range(1, 3)));
}

}  // namespace
}  // namespace cohort::internal
