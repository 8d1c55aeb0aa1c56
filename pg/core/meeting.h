#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "pg/core/mailbox.h"
#include "topology/members.h"

namespace cohort::internal {

// One value merged up a tree over some of a meeting's members, and handed down again to them all.
struct Tally {
  std::string tag;  // Unique among the tallies that a rank takes part in between two votes.
  Members members;
  std::string value;  // This rank's part, and then the result: all parts, in any order.
};

// One collective call among a set of ranks, as a state machine that never waits. It goes through
// rounds: gathers, which a failing rank may skip, and votes, which all members attend and whose
// result they all share.
//
// A tree cannot tell an absent rank from those below it. So once a deadline passes, a few
// collectors call the roll of all members and publish who did not answer. Only then does any rank
// write to all others.
class Meeting {
 public:
  // How long a collector waits for answers.
  static constexpr absl::Duration kRollCallTime = absl::Milliseconds(350);

  // The next meeting of these members for a purpose. One that the others gave up before this rank
  // came is passed over, so that ranks fall back into step after a timeout or an abort. News of
  // that may come only with a later rank, so key() and id() can change until the first vote has
  // ended.
  static std::shared_ptr<Meeting> Next(const std::shared_ptr<Mailbox>& mailbox,
                                       std::string_view purpose, const Members& members);

  // The meeting at which these members will one day release what they are making now. Open it
  // before the vote that commits.
  std::shared_ptr<Meeting> OpenFarewell() const;

  Meeting(std::shared_ptr<Mailbox> mailbox, MeetingKey key, Members members);
  ~Meeting();
  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;

  const Members& members() const { return members_; }
  const MeetingKey& key() const { return key_; }
  uint64_t id() const;  // The same on all members, and different for each meeting.

  // Names the call for messages. An exclusive one keeps this rank from attending any other.
  void Attend(std::string call, bool exclusive);

  void StartGather(std::vector<Tally> tallies);
  void StartVote(std::string ballot);
  // Reads the mailbox and moves on. `busy` says what keeps this rank from the vote, if anything.
  void Step(std::string_view busy);

  bool round_complete() const;
  // The round's values, in the order of its tallies.
  std::vector<std::string> TakeResults();

  // Whether the first vote still waits for this rank's subtree, so that nobody can be past it.
  bool assembling() const;
  // Whether members should stop working and come to the vote.
  bool alarmed() const { return alarm_ >= votes_ || roll_called_; }
  // Not OK once the meeting has broken up.
  const absl::Status& over() const { return over_; }

  void RaiseAlarm();
  // Asks the collectors for a roll call.
  void Summon();
  // Ends the meeting without a collector's verdict.
  void GiveUp();
  // Ends the meeting, and has the tree tell the other members why.
  void Leave(const absl::Status& why);
  // Ends another meeting too, which some of the members are waiting in instead.
  void LeaveWithRival(const MeetingKey& rival, absl::Status why);

 private:
  struct Progress {
    Tally tally;
    int place = 0;
    size_t children_heard = 0;
    bool sent = false;
    bool complete = false;
  };

  void Start(std::vector<Tally> tallies);
  // Moves on from the meeting, which is over, to the next that is not.
  void PassOver();
  void Handle(Letter letter, std::string_view busy);
  void Advance(Progress& progress);
  std::optional<std::string> TakeEarly(Letter::Type type, const std::string& tag);
  void Collect();
  void Send(int to, Letter::Type type, std::string body = "", std::string tag = "");
  void TellNeighbours(Letter::Type type, const std::string& body);
  Members Collectors() const;

  const std::shared_ptr<Mailbox> mailbox_;
  MeetingKey key_;
  const Members members_;
  std::string call_;
  bool exclusive_ = false;

  std::string first_ballot_;
  bool passing_ = false;
  int votes_ = 0;
  std::vector<Progress> round_;
  std::vector<Letter> early_;  // Parts and results that no tally has taken yet.
  int alarm_ = -1;             // The latest vote to which an alarm has called.
  bool stepped_ = false;
  bool summoned_ = false;
  bool roll_called_ = false;
  std::optional<absl::Time> collecting_until_;
  std::map<int, std::string> answers_;
  absl::Status over_;
};

}  // namespace cohort::internal
