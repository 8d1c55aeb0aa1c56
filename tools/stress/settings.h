#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "pg/options.h"
#include "topology/config.h"

namespace cohort::tools::stress {

// NCCL tunes no all-reduce of a smaller group to NVLS, unless NCCL_ALGO tells it to.
inline constexpr int kFewestMembersForNvls = 5;
// The one --leak kind that all ranks make together.
inline constexpr std::string_view kRegistrationLeak = "registration";

// What the command line asks for.
struct Settings {
  // The settings that all ranks must share, by flag, apart from the layout's.
  std::map<std::string, std::string> Describe() const;
  bool Wants(const std::string& workload) const;
  // How many cycles follow those asked for, if a count is in doubt then.
  int ExtraCycles() const;

  std::string config;  // The file, if any.
  LayoutConfig layout;
  Options options = {.deadline = absl::Minutes(1)};
  int cycles = 50;
  std::optional<int> extra_cycles;
  int abort_every = 0;
  int nvls_kib = 8 << 10;
  std::string bootstrap = "auto";
  bool share_gpu = false;
  bool require_nvls = false;
  bool check_values = true;
  std::set<std::string> workloads;  // Those that were named; "all" is one.
  std::string leak;

  std::string json;
  std::string junit;
  std::string html;
  std::string trace;
  std::string dump;

  std::vector<std::string> notes;  // About the config file.
  // A mistake on the command line. The rank still joins the job, or its peers would wait for it.
  absl::Status error;
};

// Gives the text to print instead of running, for --help and --version.
std::optional<std::string> ParseSettings(const std::vector<std::string>& words, Settings& settings);

// Every workload but "all", in the order in which a cycle runs them.
std::vector<std::string> WorkloadNames();

}  // namespace cohort::tools::stress
