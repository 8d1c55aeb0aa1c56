#include "nvls/account.h"

#include <algorithm>

#include "witness/driver_tap.h"

namespace cohort::nvls {
namespace {

std::atomic<uint32_t> last_mark = 0;

}  // namespace

Account::Account(std::shared_ptr<const witness::DriverTap> tap)
    : tap_(std::move(tap)), mark_(++last_mark) {}

void Account::Expose() {
  if (last_unexposed_ != UINT64_MAX) return;
  uint64_t newest = 0;
  for (const witness::MulticastObject& object : tap_->multicast_objects()) {
    newest = std::max(newest, object.number);
  }
  last_unexposed_ = newest;
}

void Account::Inherit(const Account& other) {
  const Balance left = other.Read();
  const internal::MutexLock lock(mutex_);
  if (left.objects > 0) inherited_.insert(other.mark_);
  if (left.doubtful > 0)
    last_unexposed_ = std::min<uint64_t>(last_unexposed_, other.last_unexposed_);
}

Account::Balance Account::Read() const {
  Balance balance;
  const auto objects = tap_->multicast_objects();
  const internal::MutexLock lock(mutex_);
  for (const witness::MulticastObject& object : objects) {
    if (object.mark == 0 && object.number > last_unexposed_) ++balance.doubtful;
    if (object.mark != mark_ && !inherited_.contains(object.mark)) continue;
    ++balance.objects;
    balance.bindings += object.bindings;
  }
  return balance;
}

}  // namespace cohort::nvls
