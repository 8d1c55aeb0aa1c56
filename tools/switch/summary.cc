#include "tools/switch/summary.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tools/common/output.h"

namespace cohort::tools::nvswitch {
namespace {

std::string Counted(int count, std::string_view one, std::string_view several) {
  return absl::StrCat(count, " ", count == 1 ? one : several);
}

const char* Name(Kernels kernels) {
  return kernels == Kernels::kRun ? "run" : kernels == Kernels::kSkip ? "skipped" : "refused";
}

}  // namespace

std::string Introduction(const std::string& gpu, Kernels kernels) {
  return absl::StrCat(
      "an 8-GPU NVSwitch node is emulated on one ", gpu,
      ". Multicast objects and their slots are a model, and no data passes through them. ",
      kernels == Kernels::kRun    ? "NCCL is kept from choosing NVLS kernels."
      : kernels == Kernels::kSkip ? "NCCL's kernels are skipped, so its results are wrong."
                                  : "NCCL may choose NVLS, so its kernels are refused.");
}

std::vector<std::string> Summary::Lines() const {
  std::vector<std::string> lines;
  if (incidents.skipped_kernels > 0) {
    lines.push_back(absl::StrCat("skipped ", incidents.skipped_kernels, " of NCCL's kernels"));
  }
  if (incidents.refusals > 0) {
    lines.push_back(absl::StrCat(Counted(incidents.refusals, "refusal", "refusals"),
                                 "; the first: ", incidents.first_refusal));
  }
  if (pool.objects > 0) {
    lines.emplace_back("a process that holds multicast objects has outlived the command");
  }
  if (pool.objects_made == 0)
    lines.emplace_back("NVLS not exercised: no multicast object was made");
  lines.push_back(absl::StrCat(
      "emulated pool: peak ", pool.peak_slots, " of ", pool.slots,
      " slots; left unreleased: ", Counted(slots_left(), "slot", "slots"), " and ", objects_left(),
      " of ", Counted(pool.objects_made, "multicast object", "multicast objects")));
  return lines;
}

std::string Summary::Json() const {
  return JsonText({{"format_version", 1},
                   {"emulated_on", gpu},
                   {"nccl_kernels", Name(kernels)},
                   {"status", status},
                   {"slots", pool.slots},
                   {"peak_slots", pool.peak_slots},
                   {"slots_left", slots_left()},
                   {"objects_made", pool.objects_made},
                   {"objects_left", objects_left()},
                   {"times_emptied", pool.times_emptied},
                   {"skipped_kernels", incidents.skipped_kernels},
                   {"refusals", incidents.refusals},
                   {"first_refusal", incidents.first_refusal}},
                  2);
}

}  // namespace cohort::tools::nvswitch
