#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>

#include "base/mutex.h"
#include "witness/thread_mark.h"

namespace cohort::witness {
class DriverTap;
}

namespace cohort::nvls {

// The multicast objects that the driver holds because of one owner's calls: those made under
// ThreadMark(mark()). Others in the process, such as a framework's, do not count. Thread-safe.
class Account {
 public:
  struct Balance {
    int objects = 0;
    int bindings = 0;
    // Objects that no account's calls made, and that may be this owner's; see Expose.
    int doubtful = 0;
  };

  // The tap must work.
  explicit Account(std::shared_ptr<const witness::DriverTap> tap);

  uint32_t mark() const { return mark_; }
  // From now on the owner's objects can also come from calls that bear no mark.
  void Expose();
  // From now on, what is left of the other's objects counts as this one's.
  void Inherit(const Account& other);
  Balance Read() const;

 private:
  const std::shared_ptr<const witness::DriverTap> tap_;
  const uint32_t mark_;
  std::atomic<uint64_t> last_unexposed_ = UINT64_MAX;  // The newest object at the first Expose.
  mutable internal::Mutex mutex_;
  std::set<uint32_t> inherited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::nvls
