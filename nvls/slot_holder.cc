#include "nvls/slot_holder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace cohort::nvls {

void SlotHolder::BorrowFrom(SlotHolder& lender, int slots) {
  lender_ = &lender;
  const internal::MutexLock lock(lender.audit_mutex_);
  ++lender.users_;
  lender.lent_ = slots;
}

SlotHolder::Audit SlotHolder::AuditRelease(std::string_view name, bool freed) {
  if (account_ != nullptr && freed) {
    SlotHolder& owner = lender_ ? *lender_ : *this;
    const internal::MutexLock lock(owner.audit_mutex_);
    if (lender_ != nullptr) owner.account_->Inherit(*account_);
    return owner.Surplus(name, --owner.users_ > 0 ? owner.lent_ : 0, KnownLoss());
  }
  Audit audit = {KnownLoss().value_or(Loss()), absl::OkStatus()};
  if (account_ != nullptr) {
    audit.unchecked = absl::UnknownError(absl::StrCat("\"", name, "\" has not been freed"));
  }
  return audit;
}

SlotHolder::Audit SlotHolder::AuditSurplus(std::string_view name, int expected) {
  if (lender_ != nullptr) return {};  // Its release tells.
  const internal::MutexLock lock(audit_mutex_);
  return Surplus(name, expected, KnownLoss());
}

SlotHolder::Audit SlotHolder::Surplus(std::string_view name, int expected,
                                      const std::optional<Loss>& known) {
  const Account::Balance held = account_->Read();
  Audit audit;
  audit.loss = {std::max(held.objects - expected - found_, 0),
                absl::StrCat("the driver still holds ", held.objects, " multicast object(s) with ",
                             held.bindings, " binding(s) that its calls made, where ", expected,
                             " may be left. They stay until the process ends", known ? ": " : "",
                             known ? known->why : "")};
  found_ += audit.loss.slots;
  if (held.doubtful > 0) {
    audit.unchecked = absl::UnknownError(
        absl::StrCat("the process holds ", held.doubtful,
                     " multicast object(s) that calls on the raw handle of \"", name,
                     "\" may have made, or another library; cohort-watch counts both"));
  }
  return audit;
}

}  // namespace cohort::nvls
