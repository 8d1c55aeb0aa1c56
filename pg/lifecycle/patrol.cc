#include "pg/lifecycle/patrol.h"

namespace cohort::internal {

absl::StatusOr<std::unique_ptr<Patrol>> Patrol::Start(std::string what, absl::Duration period,
                                                      std::function<void()> round) {
  auto stop = std::make_shared<Signal>();
  std::shared_ptr<Work> work =
      WorkerPool().Start(std::move(what), [period, stop, round = std::move(round)] {
        while (!stop->WaitPast(0, Now() + period)) round();
        return absl::OkStatus();
      });
  if (work->Withdraw()) return work->status();
  return std::unique_ptr<Patrol>(new Patrol(std::move(stop), std::move(work)));
}

void Patrol::Stop(Instant until) {
  stop_->Notify();
  if (!work_->is_this_thread()) work_->Wait(until);
}

}  // namespace cohort::internal
