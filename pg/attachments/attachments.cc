#include "pg/attachments/attachments.h"

#include <algorithm>

namespace cohort {

absl::Status internal::NeedsNccl(std::string_view what) {
  return absl::FailedPreconditionError(absl::StrCat(
      what, " needs the NCCL backend; create the registry with it, and use no CPU group"));
}

bool Attachment::stale() const {
  return state_ == nullptr || std::ranges::all_of(state_->parts, [](const auto& part) {
           // A background teardown returns before it has freed memory.
           return part->policy().stage == internal::ReleasePolicy::kMemory
                      ? !part->Usable().ok()
                      : part->phase() == internal::Resource::Phase::kGone;
         });
}

}  // namespace cohort
