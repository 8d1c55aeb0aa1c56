#include "tests/campaign/scenario.h"

#include <algorithm>
#include <bit>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "gpu/nccl.h"

namespace cohort::test {
namespace {

constexpr absl::Duration kDeadline = absl::Seconds(1);

constexpr char kMaking[] =
    "ncclGetUniqueId ncclCommInitRankConfig ncclCommInitRankConfig ncclCommSplit cuEventCreate "
    "cuMemCreate cuMulticastCreate cuMulticastAddDevice cuMulticastBindMem cuMemMap";
constexpr char kUsing[] = "ncclAllReduce cuEventRecord cuEventQuery ncclCommGetAsyncError";
constexpr char kEnding[] =
    "ncclCommFinalize ncclCommDestroy ncclCommGetAsyncError cuEventQuery cuEventDestroy "
    "cuMemRelease cuMemUnmap cuMulticastUnbind";
constexpr char kAborting[] = "ncclCommAbort ncclGroupStart ncclGroupEnd cuMemRelease";

// In the order of Step::Kind: a name, and calls that the step is likely to make.
constexpr std::pair<const char*, const char*> kKinds[] = {
    {"Create", "cuDevicePrimaryCtxRetain cuMemAlloc cuStreamCreateWithPriority cuDeviceGetUuid"},
    {"Initialize", kMaking},
    {"Reconfigure", kMaking},
    {"NewGroup", kMaking},
    {"Default", kMaking},
    {"collective", kUsing},
    {"WarmUp", kUsing},
    {"graph", "ncclAllReduce cuUserObjectCreate cuGraphExecDestroy cuGraphDestroy"},
    {"callback", kUsing},
    {"buffer", "ncclCommRegister ncclCommDeregister"},
    {"symmetric",
     "cuMemCreate cuMemExportToShareableHandle cuMemImportFromShareableHandle cuMemMap "
     "cuMemSetAccess cuMulticastBindMem cuMemAddressFree cuCtxSynchronize"},
    {"window", "ncclCommWindowRegister ncclCommWindowDeregister"},
    {"staging", "cuMemHostAlloc cuMemcpyAsync cuEventRecord cuMemFreeHost"},
    {"Suspend", "ncclCommSuspend ncclCommMemStats ncclCommFinalize ncclCommDestroy"},
    {"Resume", "ncclCommResume ncclCommInitRankConfig cuMemCreate"},
    {"Release", kEnding},
    {"Release(attachment)", kEnding},
    {"Shrink", kAborting},
    {"Destroy", kEnding},
    {"DestroyInBackground", kEnding},
    {"Abort", kAborting},
    {"Recycle", kEnding},
    {"Recycle(group)", kEnding},
};

// Writes a program that is valid if nothing fails, and then picks what fails.
class Author {
 public:
  Author(uint64_t seed, int size, int nccl_version)
      : random_(seed), size_(size), all_(AllOf(size)), nccl_version_(nccl_version) {}

  Scenario Write(bool exits) {
    PickOptions();
    Add(Step::kCreate, all_);
    for (int lifetimes = 1 + OneIn(3); lifetimes > 0; --lifetimes) AddLifetime();
    PickFaults(exits);
    return scenario_;
  }

 private:
  struct Target {
    std::string name;
    Mask ranks;
  };

  // Not a distribution of <random>'s, whose results differ between standard libraries.
  int Below(size_t bound) { return static_cast<int>(random_() % bound); }
  bool OneIn(int count) { return Below(count) == 0; }
  Mask OneRank() { return Mask{1} << Below(size_); }
  Mask SomeRanks() { return 1 + Below(all_); }

  int Divisor(int number) {
    while (true) {
      if (const int divisor = 1 + Below(number); number % divisor == 0) return divisor;
    }
  }

  void PickOptions() {
    Options& options = scenario_.options;
    options.backend = Backend::kNccl;
    options.deadline = kDeadline;
    options.sharing = OneIn(10) ? Sharing::kNone : OneIn(2) ? Sharing::kLanes : Sharing::kAll;
    options.lazy = OneIn(3);
    options.connect = OneIn(4);
    options.nonblocking = OneIn(3);
    options.keep_idle = OneIn(4) ? 16 : Below(3);
    options.warm = OneIn(2);
    options.max_background = 1 + Below(2);
    if (OneIn(6)) options.nvls.slots = 4 + Below(24);
    if (OneIn(10)) scenario_.free_slots = 4 + Below(24);
    scenario_.abort_at_once = !OneIn(6);
    scenario_.ends_by_abort = OneIn(2) ? 0 : SomeRanks();
  }

  Step& Add(Step::Kind kind, Mask ranks, const std::string& group = "") {
    return scenario_.steps.emplace_back(Step{kind, ranks, group, Below(1000)});
  }

  void AddLayout(Step::Kind kind, Mask ranks) {
    LayoutConfig& layout = Add(kind, ranks).layout;
    const int size = std::popcount(ranks);
    layout.tp = Divisor(size);
    layout.pp = Divisor(size / layout.tp);
    const int rest = size / layout.tp / layout.pp;
    if (OneIn(3)) layout.cp = Divisor(rest);
    if (OneIn(3)) layout.ep = Divisor(rest);
  }

  Target LayoutGroup(Mask ranks) {
    constexpr const char* kNames[] = {"tp", "pp", "dp", "dp-cp", "tp-dp-cp"};
    return {kNames[Below(std::size(kNames))], ranks};
  }

  Target AnyGroup() {
    if (has_default_ && OneIn(4)) return {"default", all_};
    return !further_.empty() && OneIn(2) ? further_[Below(further_.size())] : LayoutGroup(all_);
  }

  void AddOn(Step::Kind kind, const Target& target) { Add(kind, target.ranks, target.name); }

  void AddAttachment() {
    const auto kind = static_cast<Step::Kind>(Step::kGraph + Below(6));
    const Target target = AnyGroup();
    if (kind == Step::kWindow) AddOn(Step::kSymmetric, target);
    AddOn(kind, target);
    if (OneIn(2)) AddOn(Step::kCollective, target);
    if (OneIn(4)) {
      AddOn(Step::kReleaseAttachment, target);
    } else if (kind == Step::kGraph || kind == Step::kBuffer || kind == Step::kWindow) {
      pinned_ = true;
    }
  }

  void AddSleep() {
    const bool can_keep = gpu::nccl::kSuspend.In(nccl_version_) && !scenario_.options.warm;
    if (pinned_ && !can_keep) return;
    Add(Step::kSuspend, all_).variant = can_keep && (pinned_ || OneIn(2));
    Add(Step::kResume, all_);
    AddOn(Step::kCollective, AnyGroup());
  }

  void AddUse() {
    const int choice = Below(13);
    if (choice < 2) return AddOn(Step::kCollective, AnyGroup());
    if (choice < 7) return AddAttachment();
    if (choice == 7) return AddSleep();
    if (choice == 8) return AddLayout(Step::kReconfigure, all_);
    if (choice == 9) {
      Add(Step::kWarmUp, all_);
    } else if (choice == 10 && !has_default_) {
      has_default_ = true;
      Add(Step::kDefault, all_);
    } else {
      further_.push_back({absl::StrCat("group", scenario_.steps.size()), SomeRanks()});
      AddOn(Step::kNewGroup, further_.back());
      if (!OneIn(3)) return;
      const bool recycles = OneIn(2);
      if (recycles) AddOn(Step::kCollective, further_.back());
      AddOn(recycles ? Step::kRecycleGroup : Step::kReleaseGroup, further_.back());
      if (!recycles) return further_.pop_back();
      AddOn(Step::kNewGroup, further_.back());
      AddOn(Step::kCollective, further_.back());
    }
  }

  void AddAbort() {
    Add(Step::kAbort, all_);
    has_default_ = pinned_ = false;
  }

  void AddLifetime() {
    AddLayout(Step::kInitialize, all_);
    for (int uses = 1 + Below(5); uses > 0; --uses) AddUse();
    further_.clear();
    const Mask survivors = all_ & ~OneRank();
    switch (Below(8)) {
      case 0:
        Add(Step::kShrink, survivors, "tp-dp-cp");
        Add(Step::kCollective, survivors, "tp-dp-cp");
        AddAbort();
        scenario_.steps.back().dropped = all_ & ~survivors;
        return;
      case 1:
        AddAbort();
        AddLayout(Step::kInitialize, survivors);
        AddOn(Step::kCollective, LayoutGroup(survivors));
        Add(Step::kDestroy, survivors);
        return;
      case 2:
        return AddAbort();
      default:
        const bool recycles = OneIn(3);
        Add(recycles   ? Step::kRecycle
            : OneIn(3) ? Step::kDestroyInBackground
                       : Step::kDestroy,
            all_);
        if (recycles) AddLifetime();
    }
  }

  std::string PickFault(const Step& step, const std::string& action, Mask ranks) {
    const std::vector<std::string> likely = absl::StrSplit(kKinds[step.kind].second, ' ');
    const std::string call = OneIn(2) ? "*" : likely[Below(likely.size())];
    int nth = call == "*" ? 1 + Below(size_t{4} << Below(7)) : 1 + Below(1 + Below(3));
    if (call != "*" && action == "error" && OneIn(5)) nth = 0;  // Every call.
    std::string effect = action;
    if (action == "error") {
      // Out of memory or a system error, an internal error or no initialization, fabric not ready.
      absl::StrAppend(&effect, ":",
                      call.starts_with("cuMulticast") && OneIn(3) ? 802 : 2 + Below(2));
    } else if (action == "delay") {
      // Some end just before the deadline, and some just after it.
      const bool brief = !OneIn(4);
      const int milliseconds = brief ? 1 + Below(60) : 700 + Below(900);
      scenario_.delay += absl::Milliseconds(milliseconds);
      scenario_.harmless &= brief;
      absl::StrAppend(&effect, ":", milliseconds);
    }
    scenario_.harmless &= action == "delay";
    return absl::StrCat("call=", call, ",ranks=", absl::StrJoin(RanksOf(ranks), "+"), ",nth=", nth,
                        ",action=", effect, ";");
  }

  void PickFaults(bool exits) {
    const std::vector<Step>& steps = scenario_.steps;
    scenario_.armed_at = OneIn(30) ? 0 : 1 + Below(steps.size() - 1);
    const Step& step = steps[scenario_.armed_at];
    const int choice = Below(100);
    if (!exits && choice < 8) {
      if (step.kind == Step::kCreate) return;
      scenario_.action = "abort";
      scenario_.racing = OneRank();
      scenario_.race_after = absl::Microseconds(Below(size_t{100} << Below(9)));
      return;
    }
    scenario_.action = exits ? "exit" : choice < 20 ? "hang" : choice < 35 ? "delay" : "error";
    scenario_.faults =
        PickFault(step, scenario_.action, !exits && OneIn(4) ? SomeRanks() : OneRank());
    if (!OneIn(5)) return;
    // A second fault, often in the clean-up after the first.
    const Step second = OneIn(2) ? Step{Step::kAbort, all_} : step;
    const char* action = OneIn(8) ? "hang" : OneIn(3) ? "delay" : "error";
    scenario_.faults += PickFault(second, action, SomeRanks());
  }

  std::mt19937_64 random_;
  const int size_;
  const Mask all_;
  const int nccl_version_;
  Scenario scenario_;
  std::vector<Target> further_;
  bool has_default_ = false;
  bool pinned_ = false;  // Whether something may keep a communicator from being made again.
};

}  // namespace

std::vector<int> RanksOf(Mask mask) {
  std::vector<int> ranks;
  for (; mask != 0; mask &= mask - 1) ranks.push_back(std::countr_zero(mask));
  return ranks;
}

std::string Scenario::ToString() const {
  std::string text = absl::StrCat(
      "sharing=", options.sharing, " lazy=", options.lazy, " connect=", options.connect,
      " nonblocking=", options.nonblocking, " keep_idle=", options.keep_idle,
      " warm=", options.warm, " slots=", options.nvls.slots, "/", free_slots, ";");
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    absl::StrAppend(&text, " ", i, ":", kKinds[step.kind].first, "(", step.group);
    if (step.kind == Step::kInitialize || step.kind == Step::kReconfigure) {
      absl::StrAppend(&text, "tp", step.layout.tp, " pp", step.layout.pp);
    }
    absl::StrAppend(&text, step.ranks == steps[0].ranks ? "" : " on ",
                    step.ranks == steps[0].ranks ? "" : absl::StrJoin(RanksOf(step.ranks), "+"),
                    ")");
  }
  return absl::StrCat(text, "; from step ", armed_at, ": ", faults, racing != 0 ? "Abort on " : "",
                      absl::StrJoin(RanksOf(racing), "+"));
}

Scenario RandomScenario(uint64_t seed, int size, int nccl_version, bool exits) {
  return Author(seed, size, nccl_version).Write(exits);
}

Scenario OneCycle(const std::string& faults) {
  const Mask all = AllOf(4);
  Scenario scenario;
  scenario.options = {.backend = Backend::kNccl,
                      .sharing = Sharing::kAll,
                      .deadline = kDeadline,
                      .nvls = {.slots = 10}};
  scenario.steps = {{Step::kCreate, all},
                    {.kind = Step::kInitialize, .ranks = all, .layout = {.tp = 2, .pp = 2}},
                    {Step::kCollective, all, "tp"},
                    {Step::kDestroy, all}};
  scenario.faults = faults;
  scenario.harmless = faults.empty();
  if (!faults.empty()) scenario.action = "error";
  return scenario;
}

}  // namespace cohort::test
