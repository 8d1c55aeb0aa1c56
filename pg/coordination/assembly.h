#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "pg/coordination/membership.h"

namespace cohort::internal {

// One try of all ranks that are present, spares included, to agree on who has which place. It is a
// state machine that never waits.
//
// Who is present comes from the roster, so ranks whose rosters differ meet apart, and get nowhere
// until the news has reached them. An error for which IsUpheaval holds says that it has: try again.
// The first vote tells all ranks the latest view that any has committed. The second commits the
// next, if those present are a quorum.
class Assembly {
 public:
  static constexpr int kAllPresent = 0;

  // What this rank brings.
  struct Wish {
    bool troubled = false;  // Its groups may have work that was cut short.
    bool leaving = false;
    std::optional<int> places = {};  // How many there should be. Unset keeps the number.
    std::vector<int> joiners = {};   // To be admitted.
    bool sees_strangers = false;
    // Checks a layout of so many places, and adds to the second vote.
    std::function<absl::Status(int places, Ballot& ballot)> plan = {};
  };

  struct Outcome {
    enum Kind {
      kAdmitted,   // More ranks are present now. Meet again.
      kStrangers,  // Get to know one another at the rendezvous, and meet again.
      kSamePlaces,
      kRebuild,
    };

    Kind kind = kSamePlaces;
    View before = {};
    bool troubled = false;  // On any rank.
    Members leaving = {};
    Ballot plans = Ballot(0);  // Of kRebuild.
    std::shared_ptr<Rendezvous> rendezvous = {};
  };

  // Whether others wait for this rank in one.
  static bool Awaits(Mailbox& mailbox);
  // Whether a rank that has failed in one, or in what follows it, must summon the others, who may
  // have finished. A spare that missed the result harms nobody.
  static bool MustSummon(const Membership& membership, int rank);

  // Both must outlive it.
  Assembly(Attendance& attendance, Membership& membership, Wish wish, Instant now);

  Attendance::Result<Outcome> Step(Instant now, const absl::Status& interruption);

 private:
  void AbandonIfOutdated(Instant now);
  // Nothing if the second vote has begun.
  Attendance::Result<Outcome> Deliberate(Instant now, const Ballot& all);
  void Adopt(View view);

  Attendance& attendance_;
  Membership& membership_;
  Roster& roster_;
  const Wish wish_;
  const Roster::Count count_;
  Outcome outcome_;
  std::optional<View> next_;
  std::optional<Instant> outdated_since_;
};

// Says that those who are present may not go on.
absl::Status NoQuorum(const Members& present, const Members& lost);

// Gives `places` places to those who are `staying`, or one to each. Ranks keep theirs if they can,
// and vacant ones go to those whose place is gone, then to spares.
absl::StatusOr<View> Reseat(const View& view, const Members& staying, int places);

}  // namespace cohort::internal
