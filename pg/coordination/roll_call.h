#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pg/coordination/mailbox.h"

namespace cohort::internal {

// One rank's part in finding out which members of a rendezvous are silent. It never waits.
//
// The members form blocks of 4, blocks of 4 such blocks, and so on. The first member of a block
// that attends leads it, and reports on it to the leader of the block around it. So whoever is
// lost, a rank hears from at most 3 others at each level, and asks only those and the silent.
//
// A member is silent only if it has left a direct question unanswered for the bound. That is timed
// from when the question left this rank, and counts only while this rank reads its inbox, so a slow
// or frozen asker finds nobody silent. An answer takes the finding back, however late it comes.
class RollCall {
 public:
  // About one member, or merged over a block.
  struct Findings {
    void Merge(const Findings& other);
    bool SaysTheSameAs(const Findings& other) const;

    std::vector<int> silent = {};
    std::vector<int> late = {};  // Alive, but not at the vote.
    std::string note = {};       // What the first of those is doing.
    bool elsewhere = false;      // One of them is in another call.
    bool undecided = false;      // Someone knows that no member can have finished the call.
    // When the verdict must set out, if it is to reach all of these in time.
    Instant needed_by = Instant::Never();
  };

  // The mailbox and the members must outlive it.
  RollCall(Mailbox& mailbox, RendezvousKey key, const Members& members, absl::Duration bound,
           Instant now);

  // Takes any message of the rendezvous, since each is a sign of life.
  void Hear(const Message& message, Instant now);
  // Asks, answers and reports. On the rank that leads all members, gives the findings whenever they
  // account for every one.
  std::optional<Findings> Step(Instant now, Findings mine);
  // The ranks that this one has dealt with, and must tell of the end. The most urgent come first.
  std::vector<int> Contacts() const;

 private:
  struct Peer {
    enum { kUnheard, kAttending, kElsewhere } state = kUnheard;
    absl::Duration heard;                     // By `listened_`.
    std::optional<Instant> asked;             // Set while a question is open.
    std::optional<absl::Duration> delivered;  // By `listened_`.
    bool owed_answer = false;
    std::optional<Findings> findings;
  };
  struct Search;

  // The place of the first member in [begin, end) that attends, if it is known.
  std::optional<int> FindLeader(int begin, int end, Search& search);
  void Send(int place, Message::Type type, Instant now);

  Mailbox& mailbox_;
  const RendezvousKey key_;
  const Members& members_;
  const int place_;
  const absl::Duration bound_;

  int64_t looks_;
  Instant last_look_;
  absl::Duration listened_;
  std::map<int, Peer> peers_;  // By place.
  std::optional<int> superior_;
  std::optional<Findings> report_;  // What the superior has been told.
};

}  // namespace cohort::internal
