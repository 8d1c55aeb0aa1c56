#include "pg/attachments/attachments.h"

namespace cohort::internal {
namespace {

class Callback : public Resource {
 public:
  Callback(std::string name, const Site& site, Task release)
      : Resource(
            {.stage = ReleasePolicy::kDependent, .may_call_mpi = true, .gone_after_error = true},
            "callback", std::move(name), site.text),
        release_(std::move(release)) {}

  absl::Status Release(bool /*forced*/) override { return std::exchange(release_, nullptr)(); }

 private:
  Task release_;
};

}  // namespace

absl::StatusOr<Resources> AttachCallback(Call& call, const GroupStates& groups, Task release,
                                         std::string name, const Site& site) {
  if (release == nullptr) {
    return absl::InvalidArgumentError(
        "AttachCallback was given an empty function; pass a real one");
  }
  const auto callback = std::make_shared<Callback>(std::move(name), site, std::move(release));
  COHORT_RETURN_IF_ERROR(call.ledger().Enrol(callback, AsResources(groups)));
  return Resources{callback};
}

}  // namespace cohort::internal
