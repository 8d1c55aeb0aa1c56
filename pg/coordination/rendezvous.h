#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "pg/coordination/mailbox.h"
#include "pg/coordination/roll_call.h"
#include "topology/members.h"

namespace cohort::internal {

// One value merged up a tree over some of the members, and handed down again to them all.
struct Tally {
  std::string tag;  // Unique among the tallies that a rank takes part in between two votes.
  Members members;
  std::string value;  // This rank's part, and then the result: all parts, in any order.
};

// The call for which a rank attends.
struct Caller {
  enum Kind {
    kExclusive,  // It keeps the rank from any other exclusive call.
    kAside,
    kCensus,  // Its verdict decides who goes on, so it names nobody while a member is elsewhere.
  };

  std::string name;
  Kind kind;
  Deadline deadline;
};

// One collective call among a set of ranks, as a state machine that never waits. It goes through
// rounds: gathers, which a failing rank may skip, and votes, which all members attend and whose
// result they all share. When a round takes long, a roll call runs beside it, so that at the
// deadline the members know who held them up.
class Rendezvous {
 public:
  // The next rendezvous of these members for a purpose. One that the others gave up before this
  // rank came is passed over, so that ranks fall back into step after a timeout or an abort. News
  // of that may come only with a later rank, so key() and id() can change until the first vote has
  // ended.
  static std::shared_ptr<Rendezvous> Next(const std::shared_ptr<Mailbox>& mailbox,
                                          std::string_view purpose, const Members& members,
                                          RendezvousKey::Series series = RendezvousKey::kOrdinary);
  static uint64_t Channel(std::string_view purpose, const Members& members);

  // The rendezvous at which these members will one day release what they are making now. Open it
  // before the vote that commits.
  std::shared_ptr<Rendezvous> OpenFarewell() const { return OpenFarewell(members_, 0); }
  // The same for a `part` of it that some of the members will release.
  std::shared_ptr<Rendezvous> OpenFarewell(const Members& members, uint64_t part) const;

  Rendezvous(std::shared_ptr<Mailbox> mailbox, RendezvousKey key, Members members);
  ~Rendezvous();
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;

  const Members& members() const { return members_; }
  const RendezvousKey& key() const { return key_; }
  uint64_t id() const;  // The same on all members, and different for each rendezvous.

  // Comes before any round or Step.
  void Attend(const Caller& caller, Instant now);
  bool attended() const { return caller_.has_value(); }

  void StartGather(std::vector<Tally> tallies);
  // It is `due` at the deadline, unless an abort has made the call overrun that.
  void StartVote(std::string ballot, Instant due);
  // Reads the mailbox and moves on. `busy` says what keeps this rank from the vote, if anything.
  void Step(Instant now, std::string_view busy);

  bool round_complete() const;
  // The round's values, in the order of its tallies.
  std::vector<std::string> TakeResults(Instant now);

  // Whether the first vote still waits for this rank's subtree, so that nobody can be past it.
  bool assembling() const;
  // Whether members should stop working and come to the vote.
  bool alarmed() const { return alarm_ >= votes_; }
  // Not OK once the rendezvous has broken up.
  const absl::Status& over() const { return over_; }
  // The same, also by news that has been fetched while no call attends it.
  absl::Status Abandoned() const { return over_.ok() ? mailbox_->EndOf(key_) : over_; }

  void RaiseAlarm();
  // Makes this rank's neighbours in the tree find the rendezvous awaited.
  void WakeNeighbours();
  // Ends the rendezvous without the roll call's verdict.
  void GiveUp();
  // Ends the rendezvous, and tells the other members why.
  void Leave(const absl::Status& why) { End(why, mailbox_->rank()); }
  // Ends another rendezvous too, which some of the members are waiting in instead.
  void LeaveWithRival(const RendezvousKey& rival, absl::Status why);

 private:
  struct Progress {
    Tally tally;
    int place = 0;
    size_t children_heard = 0;
    bool sent = false;
    bool complete = false;
  };

  void Start(std::vector<Tally> tallies);
  // Moves on from this rendezvous, which is over, to the next.
  void PassOver();
  void Handle(Message message, Instant now);
  void Advance(Progress& progress);
  std::optional<std::string> TakeEarly(Message::Type type, const std::string& tag);
  void SpreadAlarm(int vote);
  void OpenRollCall(Instant now);
  void CallTheRoll(Instant now, std::string_view busy);
  absl::Status Verdict(const RollCall::Findings& findings) const;
  std::string SlowStore() const;
  void End(const absl::Status& why, int told_by);
  void Send(int to, Message::Type type, std::string body = "", std::string tag = "");

  const std::shared_ptr<Mailbox> mailbox_;
  RendezvousKey key_;
  const Members members_;
  std::optional<Caller> caller_;

  bool arriving_ = false;  // Until the inbox has been read, which may show that this one is over.
  std::optional<int64_t> looks_at_arrival_;
  bool passing_ = false;
  std::string first_ballot_;
  int votes_ = 0;
  std::vector<Progress> round_;
  std::vector<Message> early_;  // Parts and results that no tally has taken yet.
  int alarm_ = -1;              // The latest vote to which an alarm has called.
  Instant progressed_;          // When the latest round ended.
  Instant due_;
  std::unique_ptr<RollCall> roll_call_;
  absl::Status over_;
};

using RendezvousList = std::vector<std::shared_ptr<Rendezvous>>;

}  // namespace cohort::internal
