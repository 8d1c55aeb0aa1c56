#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "pg/coordination/transport.h"
#include "pg/store.h"

namespace cohort::internal {

// Where processes ask to join a running job. Calls block as long as the store does.
//
//   PREFIX/door       the job's first size and its session
//   SESSION/ranks     counts the ranks that joiners have drawn
//   SESSION/knocks    counts the requests
//   SESSION/knock/N   a request, signed with the job's secret
//   SESSION/ended     counts the ranks that have signed out
class Door {
 public:
  // Waits until a job with that prefix has opened one.
  static absl::StatusOr<Door> Find(KeyValueStore& store, const std::string& prefix,
                                   Instant deadline);

  Door(KeyValueStore& store, const std::string& prefix, std::string session, int founders)
      : store_(store), key_(prefix + "/door"), session_(std::move(session)), founders_(founders) {}

  const std::string& session() const { return session_; }

  // For a joiner.
  absl::StatusOr<int> DrawRank();
  absl::Status Knock(const std::string& secret, int rank, const std::string& request);
  absl::Status TakeBackKnock();

  // For a member. Transport has the contracts.
  absl::StatusOr<std::vector<Transport::Knock>> Answer(const std::string& secret);
  absl::Status SignOut(int expected);

 private:
  std::string Key(std::string_view name) const;
  std::string Value() const;
  std::string Signature(const std::string& secret, int rank, const std::string& request) const;

  KeyValueStore& store_;
  const std::string key_;
  const std::string session_;
  const int founders_;
  int64_t own_knock_ = 0;
  int64_t counted_ = 0;
  Instant renew_at_ = Instant::LongAgo();
  std::map<int64_t, int> unread_;  // And how often each has been looked for.
};

}  // namespace cohort::internal
