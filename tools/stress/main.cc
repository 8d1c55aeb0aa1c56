#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "tools/common/any_job.h"
#include "tools/common/cli.h"
#include "tools/common/output.h"
#include "tools/stress/render.h"
#include "tools/stress/settings.h"
#include "tools/stress/supervisor.h"

int main(int argc, char** argv) {
  using namespace cohort::tools;
  stress::Settings settings;
  if (const auto text = stress::ParseSettings({argv + std::min(argc, 1), argv + argc}, settings)) {
    return !Job::IsFirstRank() || WriteReport("-", *text).ok() ? kExitClean : kExitFailure;
  }
  stress::CatchSignals();
  const absl::StatusOr<std::unique_ptr<Job>> job =
      StartJob(settings.bootstrap, settings.share_gpu, settings.options.deadline);
  if (!job.ok()) {
    if (!settings.error.ok()) stress::Complain(settings.error.message());
    stress::Complain(job.status().message());
    return settings.error.ok() ? Job::ExitStatus(job.status()) : kExitUsage;
  }
  return stress::Supervisor(settings, **job).Run();
}
