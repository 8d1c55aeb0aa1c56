// Whether a group's work is done, and was sound: Group::Finished and Group::Synchronize.
#pragma once

#include "pg/lifecycle/entries.h"

namespace cohort::internal {

absl::StatusOr<bool> WorkIsFinished(const GroupState& group, const CollectiveBackend& backend);
absl::Status AwaitWork(const GroupState& group, const CollectiveBackend& backend, Stream stream);

}  // namespace cohort::internal
