#pragma once

#include <array>
#include <atomic>
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "pg/coordination/roster.h"
#include "pg/coordination/transport.h"
#include "topology/members.h"

namespace cohort::internal {

// Names one rendezvous alike on all its members.
struct RendezvousKey {
  // In place of a sequence number: it happens once, and is opened before anyone can write.
  static constexpr int64_t kOnce = -1;

  // Ranks may leave different rendezvous behind when one is lost. So each series counts afresh in
  // each era, and a sequence number is made of the series, the era and that count.
  enum Series { kOrdinary, kChangeOfRanks };
  static constexpr int64_t First(Series series, int64_t era) {
    return int64_t{series} << 62 | era << 36;
  }
  Series series() const {
    return sequence >= First(kChangeOfRanks, 0) ? kChangeOfRanks : kOrdinary;
  }

  uint64_t channel = 0;
  int64_t sequence = 0;

  friend auto operator<=>(const RendezvousKey&, const RendezvousKey&) = default;
};

struct Message {
  enum Type {
    kUp,         // A subtree's merged value, to its parent.
    kDown,       // The result, to a child.
    kAlarm,      // Someone has failed: stop working and come to the vote.
    kAsk,        // The roll call's question.
    kHere,       // The answer.
    kElsewhere,  // The answer of a rank that is in another call, with that call's name.
    kOver,       // The rendezvous has broken up, and why.
    kPassed,     // The same, from one who came after that and has gone on to the next.
    kCutShort,   // Of no rendezvous; see TellCutShort. Its channel is the communicator's id.
    kPing,       // These four are the Lookout's, and of no rendezvous either.
    kPong,
    kNews,
    kRefusal,
  };

  static Message Decode(const Transport::Packet& packet);
  std::string Encode() const;
  bool of_roll_call() const { return type == kAsk || type == kHere || type == kElsewhere; }
  bool of_lookout() const { return type >= kPing; }
  bool ends() const { return type == kOver || type == kPassed; }

  RendezvousKey key;
  Type type = kUp;
  int vote = 0;          // How many votes the sender has behind it.
  std::string tag = {};  // Which of a round's tallies; empty for a vote.
  std::string body = {};
  std::string call = {};  // The lifecycle call that the sender is in, on a first vote's kUp.
  int from = 0;
};

// Sorts a transport's packets by rendezvous. Messages for one that is yet to come are kept, and
// those for one that is over are dropped, so a late message is never taken for a later one.
// Thread-safe. Only those that post, fetch, flush or shut touch the transport.
class Mailbox {
 public:
  struct Traffic {
    int64_t rounds = 0;
    int64_t messages = 0;
    int64_t bytes = 0;
  };

  // Without `has_lookout`, messages for one are dropped.
  explicit Mailbox(std::shared_ptr<Transport> transport, bool has_lookout = false);

  int rank() const { return rank_; }
  Roster& roster() { return roster_; }
  // Null after Shut.
  std::shared_ptr<Transport> transport() const;

  // Opens the channel's next rendezvous.
  RendezvousKey Open(uint64_t channel, RendezvousKey::Series series = RendezvousKey::kOrdinary);
  // Moves a series on to a later era, and drops what was kept for rendezvous of earlier ones.
  void Advance(RendezvousKey::Series series, int64_t era);
  RendezvousKey OpenOnce(uint64_t channel);
  // From now until Close, a call takes the messages.
  void Attend(const RendezvousKey& key);
  void Close(const RendezvousKey& key);

  // A message that cannot be sent is one more way for a rank to be silent, so there is no error.
  void Post(int to, const Message& message);
  // Sorts what has arrived. Roll calls that this rank does not attend are told that it is in
  // `call`.
  absl::Status Fetch(const std::string& call);
  // The same for the messages of no rendezvous. All others wait for the next Fetch.
  absl::Status Skim();
  std::vector<Message> Take(const RendezvousKey& key);
  std::vector<Message> TakeForLookout();
  // Why a rendezvous that no call attends has broken up, or OK.
  absl::Status EndOf(const RendezvousKey& key) const;
  // As of the latest Fetch or Post.
  Transport::Pace pace() const;

  // The first votes with which other ranks wait for this one where it has not joined them.
  std::vector<Message> Waiting() const;
  // Whether anyone has written to a rendezvous of the channel that is yet to be opened.
  bool Expected(uint64_t channel) const;
  // The same for one of this era that has not broken up.
  bool Awaited(uint64_t channel, RendezvousKey::Series series) const;
  // The ranks of the latest verdict that named this one, until it votes with any other again.
  Members counted_lost() const;
  void NoteVoteWith(const Members& members);
  // How many rendezvous are open or awaited. Those that broke up before this rank came do not
  // count.
  int unfinished() const;

  // An aborted NCCL kernel runs on without waiting, and a late peer can then finish its own on what
  // that left. So before a rank stops a communicator that has work in flight, it tells the members.
  void TellCutShort(uint64_t communicator, const Members& members);
  // Gets the first rank that tells so, and is -1 until then. News that nobody holds one for is
  // dropped.
  std::shared_ptr<const std::atomic<int>> WatchCutShort(uint64_t communicator);
  // Fetches all that was sent before now, or says why it could not.
  absl::Status CatchUp(const std::string& call, Instant until);

  void CountRound();
  Traffic traffic() const;

  void Flush(Instant until) const;
  // Closes the transport and lets go of it; every later Fetch fails.
  void Shut(Instant until);

 private:
  struct Box {
    bool ended() const { return !attended && !messages.empty() && messages[0].ends(); }

    std::vector<Message> messages;
    bool attended = false;
  };

  absl::Status Usable() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Read(const std::string* call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t NextSequence(uint64_t channel, RendezvousKey::Series series) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Send(int to, const Message& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Sort(Message message, const std::string& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int rank_;
  const bool has_lookout_;
  Roster roster_;
  mutable Mutex mutex_;
  std::shared_ptr<Transport> transport_ ABSL_GUARDED_BY(mutex_);
  std::map<RendezvousKey, Box> boxes_ ABSL_GUARDED_BY(mutex_);
  std::map<RendezvousKey, Message> waiting_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, int64_t> next_sequence_ ABSL_GUARDED_BY(mutex_);
  std::array<int64_t, 2> era_begins_ ABSL_GUARDED_BY(mutex_) = {
      0, RendezvousKey::First(RendezvousKey::kChangeOfRanks, 0)};
  std::vector<Message> for_lookout_ ABSL_GUARDED_BY(mutex_);
  std::vector<Message> skimmed_over_ ABSL_GUARDED_BY(mutex_);
  Transport::Pace pace_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::weak_ptr<std::atomic<int>>> cut_short_ ABSL_GUARDED_BY(mutex_);
  size_t watched_at_sweep_ ABSL_GUARDED_BY(mutex_) = 0;
  Members counted_lost_ ABSL_GUARDED_BY(mutex_);
  Traffic traffic_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::internal
