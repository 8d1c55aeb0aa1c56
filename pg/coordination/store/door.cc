#include "pg/coordination/store/door.h"

#include <sodium.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/wire.h"
#include "pg/coordination/store/handshake.h"
#include "pg/coordination/store/stores.h"

namespace cohort::internal {
namespace {

// A request that is counted but not there is being written, or has been read or taken back.
constexpr int kLooksForKnock = 8;

const unsigned char* Bytes(const std::string& text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

std::string Door::Key(std::string_view name) const { return absl::StrCat(session_, "/", name); }
std::string Door::Value() const { return Writer().Int(founders_).Text(session_).Take(); }

// It covers the session and the rank, so a request that was overheard is of no use again.
std::string Door::Signature(const std::string& secret, int rank, const std::string& request) const {
  const std::string text = Writer().Text(session_).Int(rank).Text(request).Take();
  crypto_auth_hmacsha256_state state;
  unsigned char signature[crypto_auth_hmacsha256_BYTES];
  crypto_auth_hmacsha256_init(&state, Bytes(secret), secret.size());
  crypto_auth_hmacsha256_update(&state, Bytes(text), text.size());
  crypto_auth_hmacsha256_final(&state, signature);
  return {std::begin(signature), std::end(signature)};
}

absl::StatusOr<Door> Door::Find(KeyValueStore& store, const std::string& prefix, Instant deadline) {
  for (const Instant start = Now();;) {
    COHORT_ASSIGN_OR_RETURN(const auto value, store.Get(prefix + "/door"));
    if (value) {
      Reader reader(*value);
      const int founders = static_cast<int>(reader.Int());
      return Door(store, prefix, reader.Text(), founders);
    }
    const Instant now = Now();
    if (now >= deadline) break;
    absl::SleepFor(std::min(PollPause(now - start), deadline - now));
  }
  return absl::DeadlineExceededError(
      absl::StrCat("no job on the store takes joiners under the prefix \"", prefix,
                   "\"; give its store and its prefix, and start it with a secret"));
}

absl::StatusOr<int> Door::DrawRank() {
  COHORT_ASSIGN_OR_RETURN(const int64_t drawn, store_.Add(Key("ranks"), 1));
  return static_cast<int>(founders_ + drawn - 1);
}

absl::Status Door::Knock(const std::string& secret, int rank, const std::string& request) {
  COHORT_ASSIGN_OR_RETURN(own_knock_, store_.Add(Key("knocks"), 1));
  return store_.Set(Key(absl::StrCat("knock/", own_knock_)),
                    Writer().Int(rank).Text(request).Text(Signature(secret, rank, request)).Take());
}

absl::Status Door::TakeBackKnock() {
  if (own_knock_ == 0) return absl::OkStatus();
  return store_.Delete(Key(absl::StrCat("knock/", own_knock_)));
}

absl::StatusOr<std::vector<Transport::Knock>> Door::Answer(const std::string& secret) {
  if (Now() >= renew_at_) {
    renew_at_ = Now() + kRenewalPeriod;
    COHORT_RETURN_IF_ERROR(store_.Add(Key("ranks"), 0).status());
    COHORT_RETURN_IF_ERROR(store_.Add(Key("ended"), 0).status());
    COHORT_RETURN_IF_ERROR(store_.Set(key_, Value()));
  }
  COHORT_ASSIGN_OR_RETURN(const int64_t count, store_.Add(Key("knocks"), 0));
  while (counted_ < count) unread_.emplace(++counted_, 0);
  std::vector<Transport::Knock> knocks;
  for (auto& [number, looks] : unread_) {
    const std::string key = Key(absl::StrCat("knock/", number));
    COHORT_ASSIGN_OR_RETURN(const auto value, store_.Get(key));
    looks = value ? kLooksForKnock : looks + 1;
    if (!value) continue;
    COHORT_RETURN_IF_ERROR(store_.Delete(key));
    Reader reader(*value);
    const int rank = static_cast<int>(reader.Int());
    const std::string request = reader.Text();
    const std::string given = reader.Text();
    const std::string right = Signature(secret, rank, request);
    const bool trusted = given.size() == right.size() &&
                         sodium_memcmp(given.data(), right.data(), right.size()) == 0;
    if (rank >= founders_)
      knocks.push_back({rank, trusted ? std::optional(request) : std::nullopt});
  }
  std::erase_if(unread_, [](const auto& one) { return one.second == kLooksForKnock; });
  return knocks;
}

absl::Status Door::SignOut(int expected) {
  COHORT_ASSIGN_OR_RETURN(const int64_t ended, store_.Add(Key("ended"), 1));
  if (ended < expected) return absl::OkStatus();
  COHORT_ASSIGN_OR_RETURN(const auto value, store_.Get(key_));
  if (value == Value()) COHORT_RETURN_IF_ERROR(store_.Delete(key_));  // Or a later job has it.
  for (const char* name : {"ranks", "knocks", "ended"}) {
    COHORT_RETURN_IF_ERROR(store_.Delete(Key(name)));
  }
  return absl::OkStatus();
}

}  // namespace cohort::internal
