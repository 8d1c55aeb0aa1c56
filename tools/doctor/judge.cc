#include "tools/doctor/judge.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/numbers.h"
#include "gpu/nccl_settings.h"
#include "gpu/nccl_version.h"
#include "topology/names.h"

namespace cohort::tools::doctor {
namespace {

// A fact whose mere presence is a finding.
struct Symptom {
  const char* fact;
  const char* id;
  Finding::Severity severity;
  int exit_status;
  const char* lead;  // The fact's value follows it.
  const char* advice;
};

constexpr Symptom kSymptoms[] = {
    {"silent", "silent", Finding::kError, kExitFailure, "no answer came to ",
     "the process is frozen or lost, or cannot be reached; check its node and the launcher's "
     "messages"},
    {"store.error", "store-lost", Finding::kError, kExitFailure,
     "the other ranks cannot be heard: ",
     "check the store in COHORT_STORE, which must outlast the job"},
    {"stuck", "stuck", Finding::kError, kExitFailure, "at the deadline it was still ",
     "look for Xid errors in dmesg and check nvidia-smi there; if it is only slow, raise "
     "--deadline"},
    {"setting.NCCL_COMM_ID", "comm-id", Finding::kError, kExitUsage, "NCCL_COMM_ID is ",
     "unset it: it gives all communicators one address, so Cohort refuses to make any"},
    {"gpu.error", "gpu-unusable", Finding::kError, kExitFailure,
     "the GPU cannot be opened: ", "check its compute mode and its free memory in nvidia-smi"},
    {"nccl.error", "no-nccl", Finding::kError, kExitFailure, "there is a GPU but no usable NCCL: ",
     "put the folder of the libnccl.so.2 that the job should use first in LD_LIBRARY_PATH"},
    {"trial.wrong", "trial-wrong", Finding::kError, kExitLeak, "the trial got a wrong result: ",
     "do not train here; run cohort-stress, and report it with this tool's --json output"},
    {"trial.error", "trial-failed", Finding::kError, kExitFailure, "the trial failed: ",
     "follow that message; for NCCL's own account, run again with NCCL_DEBUG=INFO"},
    {"trial.left", "trial-leak", Finding::kError, kExitLeak, "the trial did not give all back: ",
     "run cohort-stress to see whether it grows, and report it with this tool's --json output"},
    {"slots.left", "slots-leak", Finding::kError, kExitLeak, "measuring did not give all back: ",
     "they return now that this process ends; check Fabric Manager's log"},
    {"slots.error", "slots-unknown", Finding::kError, kExitFailure,
     "the free multicast slots could not be measured: ", "mend that, or leave out --slots"},
    {"driver.error", "no-gpu", Finding::kWarning, kExitClean, "no GPU can be used: ",
     "only the host backend, on MPI, works here; for NCCL, run on a GPU node, and in a container "
     "pass the "
     "GPUs in"},
    {"multicast.off", "no-multicast", Finding::kNote, kExitClean,
     "NVLS is off: ", "groups work without it; act only if this machine should have it"},
    {"cupti.error", "no-cupti", Finding::kNote, kExitClean, "driver calls cannot be counted: ",
     "for leak checks to see multicast objects, put CUPTI's folder in LD_LIBRARY_PATH and run "
     "without a profiler"},
};

class Judgement {
 public:
  explicit Judgement(const std::vector<Facts>& all) : all_(all) {
    diagnosis_.ranks = std::ssize(all);
    for (int rank = 0; rank < diagnosis_.ranks; ++rank) {
      for (const auto& [name, value] : all[rank]) diagnosis_.facts[name][value].insert(rank);
    }
  }

  Diagnosis Finish() && {
    Differences();
    Symptoms();
    Overrides();
    Descriptors();
    Slots();
    KnownFaults();
    std::ranges::stable_sort(diagnosis_.findings, {}, &Finding::severity);
    return std::move(diagnosis_);
  }

 private:
  void Add(Finding finding) { diagnosis_.findings.push_back(std::move(finding)); }

  Holders HoldersOf(const std::string& fact) const {
    const auto found = diagnosis_.facts.find(fact);
    return found == diagnosis_.facts.end() ? Holders() : found->second;
  }

  static Ranks AllOf(const Holders& holders) {
    Ranks all;
    for (const auto& [value, ranks] : holders) all.insert(ranks.begin(), ranks.end());
    return all;
  }

  // A variable's values, on the ranks that got as far as reading it.
  Holders SettingOf(const std::string& name) const {
    Holders holders;
    for (const int rank : AllOf(HoldersOf("descriptors.soft_limit"))) {
      const auto found = all_[rank].find(kSetting + name);
      holders[found == all_[rank].end() ? "unset" : internal::Quoted(found->second)].insert(rank);
    }
    return holders;
  }

  // Points at all but the largest party.
  void Compare(const char* id, const std::string& subject, Holders holders,
               Finding::Severity severity, const std::string& advice) {
    if (holders.size() < 2) return;
    const std::string what = absl::StrCat(subject, " is ", HoldersText(holders));
    holders.erase(
        std::ranges::max_element(holders, {}, [](const auto& one) { return one.second.size(); }));
    Add({id, AllOf(holders), what, advice, severity, kExitUsage});
  }

  void Differences() {
    const std::string same = "load the same one on every rank; check PATH and LD_LIBRARY_PATH";
    const std::string pass_on = "give it one value on all ranks, as mpirun -x does";
    Compare("version-differs", "Cohort", HoldersOf("cohort"), Finding::kError, same);
    Compare("version-differs", "NCCL", HoldersOf("nccl.version"), Finding::kError, same);
    Compare("version-differs", "MPI", HoldersOf("mpi.version"), Finding::kWarning, same);
    Compare("version-differs", "the driver's CUDA", HoldersOf("driver.cuda"), Finding::kWarning,
            "install one driver on all nodes");
    for (const char* name : gpu::kSharedSettings) {
      Compare("setting-differs", name, SettingOf(name), Finding::kError,
              pass_on + "; ranks that differ may hang or corrupt data");
    }
    Compare("setting-differs", "NCCL_NET", SettingOf("NCCL_NET"), Finding::kWarning, pass_on);
    Compare("setting-differs", "NCCL_NVLS_ENABLE", SettingOf("NCCL_NVLS_ENABLE"), Finding::kWarning,
            pass_on + "; one rank without NVLS turns it off for all its groups");
    const Ranks without = AllOf(HoldersOf("driver.error"));
    const Ranks with = AllOf(HoldersOf("gpu.count"));
    if (!without.empty() && !with.empty()) {
      Add({"gpu-differs", without,
           absl::StrCat("there is a GPU on ", RanksText(with), " but none on ", RanksText(without),
                        ", so the whole job would fall back to the host backend"),
           "check nvidia-smi and CUDA_VISIBLE_DEVICES there", Finding::kError, kExitUsage});
    }
  }

  void Symptoms() {
    for (const Symptom& symptom : kSymptoms) {
      const Holders holders = HoldersOf(symptom.fact);
      if (holders.empty()) continue;
      const Ranks ranks = AllOf(holders);
      const int first = *ranks.begin();
      const bool refused =
          std::string_view(symptom.id) == "trial-failed" && !HoldersOf("trial.refused_by").empty();
      Add({symptom.id, ranks,
           absl::StrCat(holders.size() > 1 ? absl::StrCat("on rank ", first, ", for one, ") : "",
                        symptom.lead, all_[first].at(symptom.fact)),
           symptom.advice, symptom.severity, refused ? kExitUsage : symptom.exit_status});
    }
  }

  void Overrides() {
    for (const auto& [name, option] : gpu::kOverridingSettings) {
      const Ranks ranks = AllOf(HoldersOf(absl::StrCat(kSetting, name)));
      if (ranks.empty()) continue;
      Add({"setting-overrides", ranks,
           absl::StrCat(name, " is set, and overrides ", option, " for every communicator"),
           "unset it, also in NCCL's configuration files, unless that is what you want",
           Finding::kWarning});
    }
  }

  int64_t Number(int rank, const char* fact) const {
    int64_t number = INT64_MAX;
    const auto found = all_[rank].find(fact);
    return found != all_[rank].end() && absl::SimpleAtoi(found->second, &number) ? number
                                                                                 : INT64_MAX;
  }

  void Descriptors() {
    Ranks left = AllOf(HoldersOf("descriptors.needed"));
    for (const bool hard : {true, false}) {
      Ranks short_of;
      int64_t needed = 0;
      int64_t limit = INT64_MAX;
      for (const int rank : left) {
        const int64_t has =
            Number(rank, hard ? "descriptors.hard_limit" : "descriptors.soft_limit");
        const int64_t needs = Number(rank, "descriptors.needed");
        if (has >= needs) continue;
        short_of.insert(rank);
        needed = std::max(needed, needs);
        limit = std::min(limit, has);
      }
      if (short_of.empty()) continue;
      for (const int rank : short_of) left.erase(rank);
      Add({"descriptors", short_of,
           absl::StrCat("the layout needs about ", needed, " file descriptors, at ",
                        kDescriptorsForEachCommunicator, " a communicator, and the ",
                        hard ? "hard" : "soft", " limit is ", limit),
           hard ? "raise the hard limit (limits.conf, the scheduler, or the container's --ulimit "
                  "nofile), or let more groups share a communicator"
                : "run `ulimit -Sn hard` in the job's script",
           hard ? Finding::kError : Finding::kWarning, kExitUsage});
    }
  }

  void Slots() {
    const Holders free = HoldersOf("slots.free");
    if (!free.contains("0")) return;
    Add({"no-slots", free.at("0"), "no multicast slot is free",
         "end the jobs that hold them, or set NCCL_NVLS_ENABLE=0; if the node is idle, have "
         "Fabric Manager checked"});
  }

  void KnownFaults() {
    const Ranks with_nvls = AllOf(HoldersOf("multicast"));
    if (with_nvls.empty()) return;
    const int version = static_cast<int>(Number(*with_nvls.begin(), "nccl.code"));
    for (const gpu::NcclTrait& trait : gpu::nccl::kFaults) {
      if (version == 0 || !trait.In(version)) continue;
      Add({"nccl-fault", with_nvls,
           absl::StrCat("NCCL ", gpu::NcclVersionText(version), " has a fault: ", trait.fault),
           std::string(trait.remedy), Finding::kNote, kExitClean});
    }
  }

  const std::vector<Facts>& all_;
  Diagnosis diagnosis_;
};

}  // namespace

Diagnosis Judge(const std::vector<Facts>& all) { return Judgement(all).Finish(); }

}  // namespace cohort::tools::doctor
