#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "pg/coordination/transport.h"
#include "pg/store.h"

namespace cohort::internal {

// A rank's inbox in a store, and its way into the others'. Calls block as long as the store does.
//
// An inbox is a counter and numbered slots. A sender reserves a slot by adding to the counter and
// then writes it, so looking into an empty inbox is one call however many ranks could write to it.
class StoreInbox {
 public:
  // `session` starts every key, and no other lifetime may have used it.
  StoreInbox(KeyValueStore& store, std::string session, int rank)
      : store_(store), session_(std::move(session)), rank_(rank) {}

  const std::string& session() const { return session_; }

  // What is sent to an inbox that is not open is dropped.
  absl::Status Open();
  absl::Status Send(int to, const std::string& bytes);
  // All that has been written since the last call, in each sender's order.
  absl::StatusOr<std::vector<Transport::Packet>> Fetch();
  // Removes one of the slots that Fetch has read. Apart from it, so that nobody waits for this.
  absl::Status SweepOne();
  size_t unswept() const { return read_.size(); }
  // Keeps an inbox that is not read from expiring.
  absl::Status Renew();
  // Removes the inbox, and whatever this rank wrote into one that has closed.
  absl::Status Close();

 private:
  std::string Counter(int rank) const;
  std::string Slot(int rank, int64_t slot) const;
  void NoteReserved(int64_t count);
  absl::Status Withdraw(int to);

  KeyValueStore& store_;
  const std::string session_;
  const int rank_;
  int64_t reserved_ = 0;
  std::set<int64_t> unread_;  // A killed sender's slot stays here, and holds up no other.
  std::vector<int64_t> read_;
  std::map<int, int64_t> last_sent_;  // By receiver.
};

}  // namespace cohort::internal
