#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "tools/cli.h"
#include "tools/mpi_job.h"
#include "tools/output.h"
#include "tools/stress/mailbox.h"
#include "tools/stress/render.h"
#include "tools/stress/settings.h"
#include "tools/stress/supervisor.h"

int main(int argc, char** argv) {
  using namespace cohort::tools;
  stress::Settings settings;
  if (const auto text = stress::ParseSettings({argv + std::min(argc, 1), argv + argc}, settings)) {
    return !MpiJob::IsFirstRank() || WriteReport("-", *text).ok() ? kExitClean : kExitFailure;
  }
  stress::CatchSignals();
  stress::Mailbox supervisors(/*tag=*/1);
  stress::Mailbox runners(/*tag=*/2);
  const absl::StatusOr<std::unique_ptr<MpiJob>> job =
      MpiJob::Start(settings.share_gpu, settings.options.deadline);
  if (!job.ok()) {
    stress::Complain(job.status().message());
    return kExitFailure;
  }
  return stress::Supervisor(settings, **job, supervisors, runners).Run();
}
