#include "pg/coordination/store/inbox.h"

#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace cohort::internal {
namespace {

// An open inbox's counter starts here. Add would bring a closed one back from 0, so the sum tells a
// sender which of the two it found.
constexpr int64_t kOpen = int64_t{1} << 48;

}  // namespace

std::string StoreInbox::Counter(int rank) const { return absl::StrCat(session_, "/inbox/", rank); }

std::string StoreInbox::Slot(int rank, int64_t slot) const {
  return absl::StrCat(Counter(rank), ".", slot);
}

absl::Status StoreInbox::Open() { return store_.Add(Counter(rank_), kOpen).status(); }

absl::Status StoreInbox::Renew() { return store_.Add(Counter(rank_), 0).status(); }

absl::Status StoreInbox::Send(int to, const std::string& bytes) {
  COHORT_ASSIGN_OR_RETURN(const int64_t sum, store_.Add(Counter(to), 1));
  if (sum < kOpen) return Withdraw(to);
  last_sent_[to] = sum - kOpen;
  return store_.Set(Slot(to, sum - kOpen), absl::StrCat(rank_, ":", bytes));
}

// The last slot may have been written just after the receiver removed it. No earlier one can have.
absl::Status StoreInbox::Withdraw(int to) {
  if (const auto last = last_sent_.extract(to)) {
    COHORT_RETURN_IF_ERROR(store_.Delete(Slot(to, last.mapped())));
  }
  return store_.Delete(Counter(to));
}

void StoreInbox::NoteReserved(int64_t count) {
  while (reserved_ < count) unread_.insert(++reserved_);
}

absl::StatusOr<std::vector<Transport::Packet>> StoreInbox::Fetch() {
  COHORT_ASSIGN_OR_RETURN(const int64_t sum, store_.Add(Counter(rank_), 0));
  if (sum < kOpen + reserved_) {
    return absl::DataLossError(absl::StrCat("the store has lost the key ", Counter(rank_),
                                            "; it must keep Cohort's keys while a registry lives"));
  }
  NoteReserved(sum - kOpen);
  // A sender writes one slot before it reserves the next. So if the count covers its later slot,
  // the earlier one is there, and reading upwards keeps its order.
  std::vector<Transport::Packet> packets;
  for (auto slot = unread_.begin(); slot != unread_.end();) {
    COHORT_ASSIGN_OR_RETURN(const auto value, store_.Get(Slot(rank_, *slot)));
    if (!value) {
      ++slot;
      continue;
    }
    const size_t colon = value->find(':');
    int from = 0;
    if (colon == std::string::npos ||
        !absl::SimpleAtoi(std::string_view(*value).substr(0, colon), &from)) {
      return absl::DataLossError(absl::StrCat("the store's key ", Slot(rank_, *slot),
                                              " holds what Cohort did not write there"));
    }
    packets.push_back({from, value->substr(colon + 1)});
    read_.push_back(*slot);
    slot = unread_.erase(slot);
  }
  return packets;
}

absl::Status StoreInbox::SweepOne() {
  const int64_t slot = read_.back();
  read_.pop_back();
  return store_.Delete(Slot(rank_, slot));
}

absl::Status StoreInbox::Close() {
  COHORT_ASSIGN_OR_RETURN(const int64_t count, store_.Add(Counter(rank_), -kOpen));
  NoteReserved(count);
  read_.insert(read_.end(), unread_.begin(), unread_.end());
  while (unswept() > 0) COHORT_RETURN_IF_ERROR(SweepOne());
  COHORT_RETURN_IF_ERROR(store_.Delete(Counter(rank_)));
  while (!last_sent_.empty()) {
    const int to = last_sent_.begin()->first;
    COHORT_ASSIGN_OR_RETURN(const int64_t sum, store_.Add(Counter(to), 0));
    if (sum < kOpen) COHORT_RETURN_IF_ERROR(Withdraw(to));
    last_sent_.erase(to);
  }
  return absl::OkStatus();
}

}  // namespace cohort::internal
