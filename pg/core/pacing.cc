#include "pg/core/pacing.h"

#include <sched.h>

#include <algorithm>

#include "absl/strings/str_join.h"

namespace cohort::internal {
namespace {

// One creation waits for its peers part of the time, which a second can use.
constexpr int kLeastWidth = 2;
// Beyond this, a creation is waiting for something other than a core.
constexpr absl::Duration kLongestStall = absl::Milliseconds(500);

std::vector<std::string_view> Running(const Jobs& jobs) {
  std::vector<std::string_view> running;
  for (const auto& job : jobs) {
    if (!job->done()) running.push_back(job->what());
  }
  return running;
}

// Waits until at most `most` are running. False if they stall first.
absl::StatusOr<bool> ThinOut(Session& session, const Jobs& jobs, size_t most) {
  for (auto running = Running(jobs); running.size() > most; running = Running(jobs)) {
    const absl::Time until = absl::Now() + kLongestStall;
    const auto fewer = [&] { return Running(jobs).size() < running.size(); };
    COHORT_RETURN_IF_ERROR(session.Await(absl::StrJoin(running, ", "),
                                         [&] { return fewer() || absl::Now() >= until; }));
    if (!fewer()) return false;
  }
  return true;
}

}  // namespace

Processors Processors::Mine() {
  cpu_set_t set;
  // It fails on a machine with more than the set can hold.
  if (sched_getaffinity(0, sizeof set, &set) != 0) return {CPU_SETSIZE, ""};
  return {CPU_COUNT(&set), std::string(reinterpret_cast<const char*>(&set), sizeof set)};
}

int Processors::WidthFor(int ranks) const { return std::max(count / ranks, kLeastWidth); }

absl::Status RunPaced(Session& session, std::vector<Task> tasks, size_t width) {
  Jobs jobs;
  absl::StatusOr<bool> moving = true;
  for (Task& task : tasks) {
    if (moving.value_or(false)) moving = ThinOut(session, jobs, width - 1);
    jobs.push_back(session.Start(std::move(task.what), std::move(task.work)));
  }
  // After a failure, those that began late get time to meet their peers: an abort before that
  // strands sockets in NCCL.
  if (jobs.size() > width && moving.ok()) moving = ThinOut(session, jobs, 0);
  if (moving.ok()) return session.Await(jobs);
  for (const auto& job : jobs) {
    if (job->done()) COHORT_RETURN_IF_ERROR(job->status());
  }
  return moving.status();
}

}  // namespace cohort::internal
