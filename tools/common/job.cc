#include "tools/common/job.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/launcher.h"
#include "gpu/driver.h"

namespace cohort::tools {

bool RunWithin(absl::Duration limit, std::function<void()> function) {
  std::packaged_task<void()> task(std::move(function));
  const std::future<void> done = task.get_future();
  std::thread thread(std::move(task));
  const bool in_time = EndsWithin(done, limit);
  in_time ? thread.join() : thread.detach();
  return in_time;
}

Fuse::Fuse(const char* call, absl::Duration limit)
    : thread_([call, limit, done = done_.get_future()] {
        if (EndsWithin(done, limit)) return;
        std::fprintf(stderr,
                     "%s did not return within %s: another rank is lost, frozen or not running "
                     "this program; check mpirun's messages, or raise --deadline\n",
                     call, absl::FormatDuration(limit).c_str());
        std::_Exit(kExitFailure);
      }) {}

absl::Duration TimeToStart(absl::Duration deadline) {
  return std::clamp(deadline, absl::Seconds(20), absl::Hours(24));
}

Job::Job(bool share_gpu) : share_gpu_(share_gpu) {
  if (!share_gpu) return;
  setenv("NCCL_HOSTID", absl::StrCat("cohort-", getpid()).c_str(), /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
}

int Job::ExitStatus(const absl::Status& start_error) {
  return absl::IsInvalidArgument(start_error) ? kExitUsage : kExitFailure;
}

std::optional<int> Job::device() const {
  if (!share_gpu_) return std::nullopt;
  const absl::StatusOr<const gpu::Driver*> driver = gpu::Driver::Load();
  int count = 0;
  if (!driver.ok() || (*driver)->cuDeviceGetCount(&count) != CUDA_SUCCESS || count == 0) {
    return std::nullopt;
  }
  return rank_ % count;
}

bool Job::IsFirstRank() {
  const internal::Launcher* const launcher = internal::FindLauncher();
  if (launcher == nullptr) return internal::NumberInEnvironment("PMIX_RANK") <= 0;
  // A container may have RANK for all that runs in it, a person's shell included.
  const bool inherited =
      launcher->family == internal::Launcher::kTorch && launcher->local_rank() < 0;
  return inherited || launcher->rank() == 0;
}

void Job::Quit(int status, bool end_all) {
  std::fflush(nullptr);
  Abandon(status, end_all);
  std::_Exit(status);
}

void AddShareGpuFlag(CommandLine& cli, bool* target) {
  cli.Add("share_gpu", target,
          "lets several ranks of one machine use the same GPU; NCCL then talks over loopback "
          "sockets, without NVLink or NVLS");
}

}  // namespace cohort::tools
