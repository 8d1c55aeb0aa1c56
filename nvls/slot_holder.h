#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "nvls/account.h"

namespace cohort::nvls {

// Something whose calls can make multicast objects. It finds the slots that a release did not give
// back: by the driver's count if it has an account, and otherwise by what NCCL is known to do.
class SlotHolder {
 public:
  struct Loss {
    int slots = 0;
    std::string why;
  };
  struct Audit {
    Loss loss;               // Only what no earlier audit has found.
    absl::Status unchecked;  // Why there may be more, although it has an account.
  };

  // `account` may be null. `local_members` are those in this rank's NVLink domain.
  SlotHolder(std::unique_ptr<Account> account, int local_members)
      : account_(std::move(account)), local_members_(local_members) {}
  virtual ~SlotHolder() = default;

  Account* account() const { return account_.get(); }
  // For a ThreadMark around every call that may make an object.
  uint32_t mark() const { return account_ ? account_->mark() : 0; }
  int local_members() const { return local_members_; }

  // It uses `slots` objects of the lender's, which must outlive it. Either's calls may make those,
  // and they go with the last of the lender and its borrowers.
  void BorrowFrom(SlotHolder& lender, int slots);

  // This audit follows a release that has ended, or been given up on.
  Audit AuditRelease(std::string_view name, bool freed);
  // For one that should hold `expected` objects at most. It needs an account.
  Audit AuditSurplus(std::string_view name, int expected);

 private:
  // What NCCL keeps for good, going by its version and by what has happened.
  virtual std::optional<Loss> KnownLoss() const { return std::nullopt; }
  Audit Surplus(std::string_view name, int expected, const std::optional<Loss>& known)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(audit_mutex_);

  const std::unique_ptr<Account> account_;
  const int local_members_;
  SlotHolder* lender_ = nullptr;
  internal::Mutex audit_mutex_;
  int found_ ABSL_GUARDED_BY(audit_mutex_) = 0;
  int users_ ABSL_GUARDED_BY(audit_mutex_) = 1;  // Of its objects: itself, and borrowers.
  int lent_ ABSL_GUARDED_BY(audit_mutex_) = 0;
};

}  // namespace cohort::nvls
