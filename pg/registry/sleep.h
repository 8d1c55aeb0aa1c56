// The calls that change how ready all ranks' communicators are. pg/registry.h has the contracts.
#pragma once

#include "pg/lifecycle/communicator_factory.h"

namespace cohort::internal {

absl::Status WarmUp(Call& call, GroupTable& table, CommunicatorFactory& factory,
                    Releaser& releaser);
absl::StatusOr<Report> Suspend(Call& call, GroupTable& table, Releaser& releaser,
                               Registry::SuspendMode mode, absl::Span<const std::string> names);
absl::Status Resume(Call& call, GroupTable& table, CommunicatorFactory& factory,
                    Releaser& releaser);

}  // namespace cohort::internal
