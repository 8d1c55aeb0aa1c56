#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "pg/core/transport.h"
#include "pg/registry.h"

namespace cohort::internal {

// Names one meeting alike on all its members.
struct MeetingKey {
  // In place of a sequence number: the meeting happens once, and is opened before anyone can write.
  static constexpr int64_t kOnce = -1;

  uint64_t channel = 0;
  int64_t sequence = 0;

  friend auto operator<=>(const MeetingKey&, const MeetingKey&) = default;
};

struct Letter {
  enum Type {
    kUp,        // A subtree's merged value, to its parent.
    kDown,      // The result, to a child.
    kAlarm,     // Someone has failed: stop working and come to the vote.
    kSummons,   // To a collector: my deadline has passed.
    kRollCall,  // From a collector, to all.
    kHere,      // The answer, with what the sender is busy with.
    kVerdict,   // From a collector, to all: the meeting is over.
    kLeft,      // Someone has left, so the meeting is over.
    kPassed,    // The same, from one who came after that and has gone on to the next meeting.
  };

  MeetingKey key;
  Type type = kUp;
  int vote = 0;          // How many votes the sender has behind it.
  std::string tag = {};  // Which of a round's tallies; empty for a vote.
  std::string body = {};
  std::string call = {};  // The lifecycle call that the sender is in, on a first vote's kUp.
  int from = 0;
};

// Sorts a transport's messages by meeting. Letters for a meeting that is yet to come are kept, and
// those for one that is over are dropped, so a late message is never taken for a later one.
// Thread-safe. Only Open(channel), Post and Fetch touch the transport.
class Mailbox {
 public:
  explicit Mailbox(std::shared_ptr<Transport> transport);

  int rank() const { return rank_; }
  // Null after Shut.
  std::shared_ptr<Transport> transport() const;

  // Opens the channel's next meeting.
  MeetingKey Open(uint64_t channel);
  MeetingKey OpenOnce(uint64_t channel);
  void Close(const MeetingKey& key);

  absl::Status Post(int to, Letter letter);
  // Sorts what has arrived.
  absl::Status Fetch();
  std::vector<Letter> Take(const MeetingKey& key);
  // Whether a letter says that the meeting is over.
  bool IsOver(const MeetingKey& key) const;
  // The first votes with which other ranks wait for this one in meetings that it has not joined.
  std::vector<Letter> Waiting() const;

  void CountRound();
  Registry::Traffic traffic() const;

  // Lets go of the transport; every later call fails.
  void Shut();

 private:
  absl::Status Usable() const;
  void Sort(Letter letter);

  const int rank_;
  mutable std::mutex mutex_;
  std::shared_ptr<Transport> transport_;
  std::map<MeetingKey, std::vector<Letter>> boxes_;
  std::map<uint64_t, int64_t> next_sequence_;
  Registry::Traffic traffic_;
};

}  // namespace cohort::internal
