#pragma once

#include <map>
#include <optional>

#include "pg/coordination/mailbox.h"

namespace cohort::internal {

// One rank's part in keeping the roster true on all ranks. It never waits and reads no clock.
//
// The ranks that are present form a ring. Each asks the next one and the opposite one for a sign of
// life, so its cost is constant, and a run of ranks that dies together is found all at once. As in
// the roll call, a question's time starts when it has left, and passes only while the asker reads
// its inbox. So a frozen asker, or a store that stalls for all, names nobody.
//
// A rank that has news passes its roster to those 1, 2, 4 and so on places further. Questions and
// answers carry a digest, so any news that missed a rank reaches it later. What a rank says after
// it has gone is ignored.
class Lookout {
 public:
  // The mailbox must outlive it. Unless it `watches`, it only passes news on.
  Lookout(Mailbox& mailbox, bool watches, Instant now);

  // Call it after each Fetch or Skim.
  void Step(Instant now);

 private:
  struct Watched {
    Instant seen;
    std::optional<Instant> asked = {};
    bool answered = true;
    std::optional<absl::Duration> delivered = {};  // By `listened_`.
  };

  void Hear(const Message& message, Instant now);
  void Watch(const Members& present, Instant now);
  void Spread(Instant now);
  void Send(int to, Message::Type type, Instant now);

  Mailbox& mailbox_;
  Roster& roster_;
  const bool watches_;
  int64_t looks_;
  Instant last_look_;
  absl::Duration listened_;
  uint64_t spread_;  // The digest of the roster that was passed on last.
  bool said_goodbye_ = false;
  std::map<int, Watched> watched_;
  std::map<int, Instant> watchers_;  // And when each last asked.
};

}  // namespace cohort::internal
