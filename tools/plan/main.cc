// cohort-plan: shows what a layout would make and take, with no GPU or MPI. See docs/plan.md.
#include <algorithm>
#include <climits>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "gpu/nccl_version.h"
#include "tools/common/cli.h"
#include "tools/common/layout_flags.h"
#include "tools/common/output.h"
#include "tools/plan/forecast.h"
#include "tools/plan/nearest.h"
#include "tools/plan/render.h"
#include "topology/names.h"
#include "topology/sizes.h"

namespace cohort::tools {
namespace {

using internal::Layout;

constexpr int kMaxGpusPerDomain = 1024;

struct Request {
  Machine machine;
  std::optional<int> nodes;
  std::optional<int> gpus_per_domain;
  std::optional<int> slots;
  std::optional<int> rank;
  bool json = false;
  bool strict = false;
  bool warm = false;
  std::string report;
  std::string html;
};

absl::Status ParseNcclVersion(std::string_view text, int& code) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, '.');
  uint32_t minor = 0;
  uint32_t patch = 0;
  if (parts.size() < 2 || parts.size() > 3 || parts[0] != "2" ||
      !absl::SimpleAtoi(parts[1], &minor) || minor > 99 ||
      (parts.size() == 3 && (!absl::SimpleAtoi(parts[2], &patch) || patch > 99))) {
    return Usage(internal::Quoted(text), " is not a version such as 2.28.9");
  }
  // Without a patch level, take a late one: the rules change within some series.
  code = static_cast<int>(20000 + minor * 100 + (parts.size() == 3 ? patch : 9));
  if (code >= gpu::kNcclOldestSupported) return absl::OkStatus();
  return Usage(internal::Quoted(text), " is too old for Cohort; plan for ",
               gpu::NcclVersionText(gpu::kNcclOldestSupported), " or later");
}

void AddFlags(CommandLine& cli, Request& request) {
  cli.Example("cohort-plan --nodes=4 --tp=4 --pp=2 --ep=2",
              "the groups, which of them share or cross nodes, and what they take");
  cli.Example("cohort-plan --config=layout.yaml --nodes=2048 --html=plan.html",
              "a page of ranks on nodes");
  cli.Example(R"(echo '{"world": 8, "tp": 2}' | cohort-plan --config=- --json)",
              "every group's members, as Megatron makes them");
  cli.Example("cohort-plan --nodes=4 --mesh=replica:2,shard:-1,tensor:4 --groups=replica+shard",
              "a mesh, with a further kind along two of its axes");
  cli.Add("rank", &request.rank, "whose view to show (default the first)");
  cli.Add("json", &request.json, "print only every group's members, as JSON");
  cli.Add("report", &request.report, "write the forecast as JSON; - is standard output");
  cli.Add("html", &request.html, "write a self-contained page");
  cli.Add("strict", &request.strict, "exit with status 2 if there is a warning");
  cli.Add("warm", &request.warm, "count the slots of warm cycles: parents and their children");
  cli.Section("Machine");
  Machine& machine = request.machine;
  cli.Add("nodes", &request.nodes, "how many; they give the world if the layout does not", 1,
          internal::kMaxWorld);
  cli.Add("gpus_per_node", &machine.gpus_per_node, "one rank on each", 1, kMaxGpusPerDomain);
  cli.Add("gpus_per_domain", &request.gpus_per_domain,
          "GPUs that NVLink joins, such as 72 (default those of one node)", 1, kMaxGpusPerDomain);
  cli.Add("nvls_slots", &request.slots,
          "multicast slots in a domain (default 128, or 1024 across nodes); 0 if there is no NVLS");
  cli.Add("memory_budget", &machine.memory_budget_mib, "MiB of each GPU for communicators");
  cli.Add(
      {"nccl_version", "X.Y.Z", "decides how slots are counted (default 2.28.9)",
       [&machine](std::string_view text) { return ParseNcclVersion(text, machine.nccl_version); }});
}

// A mesh that gives every size says how many ranks there are.
std::optional<int> WorldOfMesh(const LayoutConfig& config) {
  std::vector<int> sizes;
  for (const MeshAxis& axis : config.mesh) {
    if (axis.size == -1) return std::nullopt;
    sizes.push_back(std::max(axis.size, 1));
  }
  if (sizes.empty()) return std::nullopt;
  return std::min<int64_t>(internal::Product(sizes) + std::max(config.rank_offset, 0), INT_MAX);
}

// Settles the config and the machine, and checks all that can be checked before any output.
absl::StatusOr<Layout> Prepare(Request& request, const LayoutFlags& flags,
                               std::vector<std::string>& notes) {
  Machine& machine = request.machine;
  machine.gpus_per_domain = request.gpus_per_domain.value_or(machine.gpus_per_node);
  machine.slots = request.slots.value_or(machine.gpus_per_domain > machine.gpus_per_node
                                             ? nvls::kDefaultRackSlots
                                             : nvls::kDefaultSlots);
  COHORT_RETURN_IF_ERROR(CheckReports(
      {{"--json", request.json ? "-" : ""}, {"--report", request.report}, {"--html", request.html}},
      {flags.path()}));
  COHORT_ASSIGN_OR_RETURN(LayoutConfig config, flags.Load(&notes));
  int max_world = internal::kMaxWorld;
  if (request.nodes) {
    const int64_t gpus = int64_t{*request.nodes} * machine.gpus_per_node;
    if (config.world > gpus) {
      return Usage("a world of ", *config.world, " does not fit on ", *request.nodes, " nodes of ",
                   machine.gpus_per_node, " GPUs; raise --nodes or leave it out");
    }
    if (!config.world) config.world = static_cast<int>(std::min<int64_t>(gpus, INT_MAX));
    max_world = static_cast<int>(std::min<int64_t>(gpus, max_world));
  }
  if (!config.world) config.world = WorldOfMesh(config);
  if (!config.world) {
    return Usage("the job's size is not known; give --nodes, --world, or world in the config");
  }

  absl::StatusOr<Layout> layout = Layout::Create(config);
  if (!layout.ok()) {
    const std::vector<std::string> nearest = NearestLayouts(config, max_world);
    if (nearest.empty()) return layout;
    return Usage(layout.status().message(), "\nThe nearest layouts that work, as flags to add:\n  ",
                 absl::StrJoin(nearest, "\n  "));
  }
  const Members ranks = layout->ranks();
  if (!request.rank) request.rank = ranks[0];
  if (!ranks.Contains(*request.rank)) {
    return Usage("--rank: ", *request.rank, " is not in the layout; choose from ",
                 ranks.ToString());
  }
  if (!request.html.empty() && ranks.size() > kMaxExaminedRanks) {
    return Usage("--html: the page shows at most ", kMaxExaminedRanks, " ranks and the layout has ",
                 ranks.size(), "; use --report instead");
  }
  return layout;
}

// Writes every output that was asked for, and gives the warnings. Standard output comes last, since
// a reader such as `head` ends this process by leaving.
absl::StatusOr<std::vector<std::string>> Show(const Request& request, const Layout& layout,
                                              Sharing sharing) {
  const bool only_groups =
      request.json && request.report.empty() && request.html.empty() && !request.strict;
  const Forecast forecast =
      only_groups ? Forecast() : MakeForecast(layout, sharing, request.warm, request.machine);
  auto* printed = &ForecastText;
  for (const auto& [path, render] :
       {std::pair{request.report, &ForecastJson}, {request.html, &ForecastPage}}) {
    if (IsStandardOutput(path)) {
      printed = render;
    } else if (!path.empty()) {
      COHORT_RETURN_IF_ERROR(WriteReport(path, render(layout, forecast, *request.rank)));
    }
  }
  COHORT_RETURN_IF_ERROR(WriteReport(
      "-", request.json ? GroupsJson(layout) : printed(layout, forecast, *request.rank)));
  return forecast.warnings;
}

int Main(int argc, char** argv) {
  CommandLine cli("cohort-plan", "[FLAGS]",
                  "Shows the groups of a parallel layout and what they would take on a machine, "
                  "before a job is submitted. Needs no GPU and no MPI.");
  Request request;
  AddFlags(cli, request);
  const LayoutFlags flags(cli);
  if (const std::optional<int> status = cli.Handle(argc, argv)) return *status;

  std::vector<std::string> notes;
  const absl::StatusOr<Layout> layout = Prepare(request, flags, notes);
  if (!layout.ok()) return cli.Fail(layout.status(), kExitUsage);
  for (const std::string& note : notes) cli.Note(note);
  const auto warnings = Show(request, *layout, flags.sharing());
  if (!warnings.ok()) return cli.Fail(warnings.status(), kExitFailure);
  if (request.strict && !warnings->empty()) {
    return cli.Fail(Usage("--strict allows no warning; fix these, or leave the flag out:\n  ",
                          absl::StrJoin(*warnings, "\n  ")),
                    kExitUsage);
  }
  return kExitClean;
}

}  // namespace
}  // namespace cohort::tools

int main(int argc, char** argv) { return cohort::tools::Main(argc, argv); }
