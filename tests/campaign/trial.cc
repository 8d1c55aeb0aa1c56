#include "tests/campaign/trial.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <functional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "pg/mpi.h"

namespace cohort::test {
namespace {

using Counts = std::map<std::string, int64_t>;
using Notes = std::map<int, std::vector<std::string>>;

constexpr absl::Duration kGrace = absl::Seconds(2);
constexpr int64_t kAny = 1 << 20;
constexpr char kSeparator[] = "\x1f";

// The simulator's kinds of object that a line of a report can stand for.
Counts Covers(const std::string& kind) {
  Counts memory = {{"allocations", kAny},
                   {"mappings", kAny},
                   {"reservations", kAny},
                   {"multicast objects", kAny},
                   {"bindings", kAny}};
  const auto memory_and = [&](Counts more) { return more.merge(memory), more; };
  if (kind == "symmetric-memory" || kind == "multicast-slot") return memory;
  // One on the front of an allocation also registers the whole.
  if (kind == "window") return memory_and({{"windows", 1}, {"registrations", 1}});
  if (kind == "buffer") return {{"registrations", 1}, {"multicast objects", 1}, {"bindings", 1}};
  if (kind == "graph") return {{"graphs", 1}, {"graph executables", 1}, {"user objects", kAny}};
  if (kind == "staging") return {{"pinned buffers", kAny}, {"events", kAny}};
  if (kind == "stream") return {{"streams", 1}};
  if (kind == "nccl-bootstrap") return {{"ids", 1}};
  if (kind == "thread") return memory_and({{"ids", kAny}, {"streams", 2}, {"events", 1}});
  if (kind != "communicator") return {};
  // One that is stuck also keeps the registry's own streams and event, and graphs queued on it.
  return memory_and(
      {{"communicators", 1}, {"user objects", kAny}, {"ids", 1}, {"events", 3}, {"streams", 2}});
}

// NCCL tells nobody of a release that fails inside it, nor always of a multicast bind that does.
bool NcclHides(const sim::Strike& strike) {
  return strike.from_nccl &&
         (strike.function.starts_with("cuMulticast") || strike.function == "cuMemRelease" ||
          strike.function == "cuMemUnmap" || strike.function == "cuMemAddressFree");
}

// The design's one exception to agreement: a rank that a fault took out of the commit round.
bool UnsureOfCommit(std::string_view message) {
  return absl::StrContains(message, "the last round") ||
         absl::StrContains(message, " ended on rank ");
}

bool Eventually(absl::Duration patience, const std::function<bool()>& condition) {
  const absl::Time began = absl::Now();
  for (; !condition(); absl::SleepFor((absl::Now() - began) / 4)) {
    if (absl::Now() - began > patience) return false;
  }
  return true;
}

// A thread of the user's. The trial's own thread makes no call that could hang.
struct Caller {
  Outcome outcome;
  std::atomic<int> thread = 0;
  std::future<void> done;
};

class Trial {
 public:
  Trial(const Rig& rig, Board& board, const Scenario& scenario, std::string sabotage)
      : rig_(rig),
        board_(board),
        scenario_(scenario),
        sabotage_(std::move(sabotage)),
        limit_(scenario.options.deadline + kGrace + scenario.delay),
        patience_(absl::Seconds(sabotage_ == "hang" ? 0 : 15)),
        player_(rig, scenario.options) {}

  Verdict Run() {
    if (rig_.rank == 0) sim::SetSlots(slots_before_ + scenario_.free_slots);
    Exchange({});
    sim::StartLog();
    const bool failed = !PlaySteps();
    verdict_.calls = sim::StopLog();
    if (sabotage_ == "leak") {
      auto other = *Registry::Create(MpiBootstrap(MPI_COMM_WORLD));
      other.release()->Default().IgnoreError();
    }
    if (failed && created_) {
      const bool aborts = !frozen_.empty() || (scenario_.ends_by_abort >> rig_.rank & 1) != 0;
      Play({aborts ? Step::kAbort : Step::kDestroy, live_}, "the ending").IgnoreError();
    }
    hidden_ = AnyRank(std::ranges::any_of(sim::Strikes(), NcclHides));
    if (created_ && frozen_.empty()) Account("after the ending");
    Thaw();
    StartAgain();
    Close();
    return Conclude();
  }

 private:
  Notes Exchange(const std::vector<std::string>& fields) {
    Notes notes;
    live_ = 0;
    for (const auto& [rank, note] : board_.Exchange(absl::StrJoin(fields, kSeparator))) {
      notes[rank] = absl::StrSplit(note, kSeparator);
      live_ |= Mask{1} << rank;
    }
    return notes;
  }

  bool AnyRank(bool mine) {
    return std::ranges::any_of(Exchange({mine ? "yes" : ""}),
                               [](const auto& note) { return !note.second[0].empty(); });
  }

  bool leads() const { return RanksOf(live_)[0] == rig_.rank; }
  bool lost_a_rank() const { return live_ != AllOf(rig_.size); }

  void Violate(const std::string& violation) {
    verdict_.violations.push_back(absl::StrCat(violation, " [rank ", rig_.rank, "]"));
  }

  std::shared_ptr<Caller> Start(std::function<absl::Status(Outcome&)> work) {
    auto caller = std::make_shared<Caller>();
    caller->done = std::async(std::launch::async, [self = caller.get(), work = std::move(work)] {
      self->thread = gettid();
      self->outcome.status = work(self->outcome);
    });
    return caller;
  }

  // A collective runs on its caller's thread, so only the watchdog's abort can end one that blocks.
  bool Frozen(const Caller& caller, bool overdue) const {
    return std::ranges::any_of(sim::Strikes(), [&](const sim::Strike& strike) {
      const bool no_rescue = strike.hung_thread != 0 || strike.function == "ncclCommAbort" ||
                             strike.function.starts_with("ncclGroup");
      return (strike.hung_thread != 0 && strike.hung_thread == caller.thread) ||
             (overdue && caller.outcome.in_collective && no_rescue);
    });
  }

  // False if the thread is frozen.
  bool Await(const std::shared_ptr<Caller>& caller, const std::string& where, bool timed = true) {
    const absl::Time since = absl::Now();
    Outcome& outcome = caller->outcome;
    while (caller->done.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      const absl::Duration spent =
          absl::Now() - std::max(since, absl::FromUnixNanos(outcome.call_began));
      if (Frozen(*caller, spent > limit_)) {
        frozen_.push_back(caller);
        verdict_.tags.insert("frozen");
        return false;
      }
      if (spent < limit_ + patience_) continue;
      std::printf("violation hang: %s never returned [rank %d]\n", where.c_str(), rig_.rank);
      std::fflush(stdout);
      _exit(1);
    }
    for (const std::string& violation : outcome.violations) {
      Violate(absl::StrCat(violation, " in ", where));
    }
    if (!timed) return true;
    verdict_.overrun = std::max(verdict_.overrun, outcome.longest - (limit_ - kGrace));
    if (outcome.longest > limit_) {
      Violate(absl::StrCat("late: ", where, " took ", absl::FormatDuration(outcome.longest)));
    }
    return true;
  }

  absl::Status Act(const Step& step, Outcome& outcome) {
    if (sabotage_ == "unprovoked" && step.kind == Step::kCollective && !thawed_) {
      return absl::InternalError("sabotage");
    }
    absl::Status status = player_.Play(step, outcome);
    if (step.kind == Step::kInitialize && rig_.rank == 1 && !thawed_) {
      if (sabotage_ == "split") status = absl::InternalError("sabotage");
      if (sabotage_ == "late" || sabotage_ == "hang") {
        outcome.Time([&] { return absl::SleepFor(limit_ + absl::Milliseconds(300)), 0; });
      }
    }
    if (!status.ok() && outcome.peers.empty() && scenario_.abort_at_once) {
      player_.Play({Step::kAbort, step.ranks}, outcome).IgnoreError();
    }
    return status;
  }

  // Gives the first rank's failure, or OK if the step succeeded on all.
  absl::Status Play(const Step& step, const std::string& where, bool race = false) {
    std::shared_ptr<Caller> racer;
    if (race) {
      racer = Start([this](Outcome& outcome) {
        absl::SleepFor(scenario_.race_after);
        return player_.Play({Step::kAbort, 0}, outcome);
      });
    }
    absl::Status status;
    std::string peers;
    if ((step.ranks >> rig_.rank & 1) != 0) {
      const auto caller = Start([this, step](Outcome& outcome) { return Act(step, outcome); });
      const bool returned = Await(caller, where);
      status = returned ? caller->outcome.status : absl::UnavailableError("it is frozen");
      if (returned) peers = caller->outcome.peers;
    }
    if (racer != nullptr) {
      Await(racer, "the racing Abort");
      if (status.ok()) peers.clear();
      status.Update(absl::AbortedError("it has aborted"));
    }
    const Mask before = live_;
    const Notes notes =
        Exchange({peers, absl::StrCat(status.raw_code()), std::string(status.message())});
    absl::Status first;
    for (const auto& [rank, note] : notes) {
      const absl::Status theirs(static_cast<absl::StatusCode>(std::stoi(note[1])), note[2]);
      if (!theirs.ok()) first.Update({theirs.code(), absl::StrCat("rank ", rank, ": ", note[2])});
      if (status.ok() || !theirs.ok() || peers.empty() || note[0] != peers) continue;
      if (UnsureOfCommit(status.message())) {
        verdict_.tags.insert("unsure");
      } else {
        Violate(absl::StrCat("split: ", where, " succeeded on rank ", rank, " but ",
                             status.ToString()));
      }
      peers.clear();
    }
    if (live_ != before) first.Update(absl::UnavailableError("a rank has exited"));
    return first;
  }

  // Up to the first that fails on any rank.
  bool PlaySteps() {
    for (size_t i = 0; i < scenario_.steps.size(); ++i) {
      const bool arms = i == scenario_.armed_at;
      if (arms) sim::SetFaults(scenario_.faults);
      failure_ = Play(scenario_.steps[i], absl::StrCat("step ", i),
                      arms && (scenario_.racing >> rig_.rank & 1) != 0);
      created_ |= failure_.ok();
      if (failure_.ok()) continue;
      verdict_.first_failure = absl::StrCat("step ", i, ", ", failure_.message());
      verdict_.tags.insert("failed");
      return false;
    }
    return true;
  }

  // What the simulator holds for this process beyond what `report` accounts for.
  std::string Unreported(const Report& report) {
    Counts allowed = before_;
    const auto allow = [&](const Counts& more) {
      for (const auto& [kind, count] : more) allowed[kind] += count;
    };
    if (player_.registry() != nullptr || no_report_)
      allow({{"streams", 2}, {"events", 1}, {"allocations", 1}});
    for (const Report::Item& item : report.items) allow(Covers(item.kind));
    // A background teardown may have been struck since the ranks last compared notes.
    if (hidden_ || std::ranges::any_of(sim::Strikes(), NcclHides)) allow(Covers("multicast-slot"));
    Counts excess;
    for (const auto& [kind, count] : sim::LiveObjects()) {
      if (count > allowed[kind]) excess[kind] = count - allowed[kind];
    }
    return absl::StrJoin(excess, ", ", absl::PairFormatter(" x"));
  }

  // Threads that are on their way out get a moment.
  void Account(const std::string& when) {
    std::string excess;
    const bool accounted = Eventually(kGrace + scenario_.delay, [&] {
      if (player_.registry() != nullptr) inventory_ = player_.registry()->Inventory();
      return (excess = Unreported(inventory_)).empty();
    });
    if (accounted) return;
    Violate(absl::StrCat("leak: ", excess, " ", when, "; listed: ", inventory_.ToString()));
  }

  // Ends the faults. What was stranded only by waiting must then go.
  void Thaw() {
    const std::vector<sim::Strike> strikes = sim::Strikes();
    sim::SetFaults("");
    // A Create that fails gives no report, in which a second failure, to clean up, could appear.
    no_report_ = !created_ && std::ranges::any_of(strikes, [](const sim::Strike& strike) {
      return strike.function == "cuCtxSetCurrent" || strike.function == "cuMemFree" ||
             strike.function.ends_with("Destroy");
    });
    hidden_ = AnyRank(std::ranges::any_of(strikes, NcclHides));
    if (AnyRank(!strikes.empty() || scenario_.racing != 0) || lost_a_rank()) {
      verdict_.tags.insert("struck");
    }
    for (const sim::Strike& strike : strikes) verdict_.tags.insert("call:" + strike.function);
    const bool provoked =
        verdict_.tags.contains("struck") && (!scenario_.harmless || scenario_.racing != 0);
    if (!failure_.ok() && !provoked && !absl::IsResourceExhausted(failure_) && leads()) {
      Violate(absl::StrCat(absl::IsDeadlineExceeded(failure_) ? "timeout: " : "unprovoked: ",
                           verdict_.first_failure));
    }

    sim::ReleaseHangs();
    thawed_ = true;
    const bool abort_failed = std::ranges::any_of(strikes, [](const sim::Strike& strike) {
      return strike.hung_thread == 0 &&
             (strike.function == "ncclCommAbort" || strike.function == "ncclCommDestroy" ||
              strike.function.starts_with("ncclGroup"));
    });
    if (abort_failed && absl::StrContains(scenario_.faults, "error")) sim::StopCommunicators();
    for (const auto& caller : std::exchange(frozen_, {})) Await(caller, "a thawed call", false);
    if (!created_) {
      player_.registry().reset();
      return;
    }
    Play({Step::kAbort, live_}, "the last Abort").IgnoreError();
    const auto waits = [](const Report::Item& item) {
      return item.outcome != Report::kStranded || item.kind == "thread" ||
             absl::StrContains(item.detail, "ever gets on");
    };
    // A graph that could not be destroyed keeps its communicator waiting for good.
    const bool settled = Eventually(limit_ + kGrace, [&] {
      inventory_ = player_.registry()->Inventory();
      return std::ranges::none_of(inventory_.items, waits) ||
             (inventory_.Count("graph", Report::kStranded) > 0 &&
              !std::ranges::all_of(inventory_.items, waits));
    });
    if (!settled) Violate("stuck: after the faults ended, " + inventory_.ToString());
    for (const Report::Item& item : inventory_.items) verdict_.tags.insert("kept:" + item.kind);
    if (player_.callbacks_owed() != 0) {
      Violate(absl::StrCat("callback: ", player_.callbacks_owed(), " more attached than run"));
    }
    Account("after the faults ended");
  }

  // On the same registry, over the ranks that are left.
  void StartAgain() {
    if (lost_a_rank() && !created_) return;  // MPI cannot duplicate a communicator any more.
    if (leads()) sim::SetSlots(sim::SlotsInUse() + 128);
    if (sabotage_ == "restart") sim::SetFaults("call=ncclCommInitRankConfig,action=error:2");
    Exchange({});
    std::vector<Step> steps = {
        {.kind = Step::kInitialize, .ranks = live_, .layout = {.tp = std::popcount(live_)}},
        {Step::kCollective, live_, "tp"}};
    if (!created_) steps.insert(steps.begin(), {Step::kCreate, live_});
    for (const Step& step : steps) {
      const absl::Status status = Play(step, "the new start");
      if (status.ok()) continue;
      // What is stranded still counts against a small budget.
      const bool small = scenario_.options.nvls.slots < 128 || scenario_.free_slots < 128;
      if (absl::IsResourceExhausted(status) && small) {
        verdict_.tags.insert("no-room");
      } else if (leads()) {
        Violate(absl::StrCat(absl::IsDeadlineExceeded(status) ? "timeout" : "restart",
                             ": the new start failed on ", status.message()));
      }
      return;
    }
    verdict_.tags.insert("restarted");
  }

  void Close() {
    if (player_.registry() != nullptr) {
      Play({Step::kDestroy, live_}, "the last Destroy").IgnoreError();
      inventory_ = player_.registry()->Inventory();
      const auto close = [this](Outcome& outcome) {
        return outcome.Time([&] { return player_.registry().reset(), absl::OkStatus(); });
      };
      Await(Start(close), "the registry's end");
    }
    Account("after the registry's end");
    if (hidden_) verdict_.tags.insert("hidden");

    int listed = hidden_ ? kAny : 0;
    for (const Report::Item& item : inventory_.items) listed += item.slots;
    int allowed = slots_before_;
    for (const auto& [rank, note] : Exchange({absl::StrCat(listed)})) allowed += std::stoi(note[0]);
    if (leads() && !Eventually(kGrace, [&] { return sim::SlotsInUse() <= allowed; })) {
      Violate(absl::StrCat("slots: ", sim::SlotsInUse() - allowed, " more are bound than listed"));
    }
    sim::ForgetIds();
  }

  Verdict Conclude() {
    std::vector<std::string> fields = {absl::StrCat(absl::ToInt64Milliseconds(verdict_.overrun)),
                                       absl::StrJoin(verdict_.tags, " ")};
    for (std::string& one : std::exchange(verdict_.violations, {})) fields.push_back(one);
    for (const auto& [rank, note] : Exchange(fields)) {
      verdict_.overrun = std::max(verdict_.overrun, absl::Milliseconds(std::stoi(note[0])));
      for (const auto tag : absl::StrSplit(note[1], ' ', absl::SkipEmpty())) {
        verdict_.tags.emplace(tag);
      }
      verdict_.violations.insert(verdict_.violations.end(), note.begin() + 2, note.end());
    }
    verdict_.live = RanksOf(live_);
    return verdict_;
  }

  const Rig& rig_;
  Board& board_;
  const Scenario& scenario_;
  const std::string sabotage_;
  const absl::Duration limit_;
  const absl::Duration patience_;  // Past the limit, until a late call counts as a hang.
  Player player_;

  const Counts before_ = sim::LiveObjects();
  const int slots_before_ = sim::SlotsInUse();
  Report inventory_;
  bool hidden_ = false;
  bool no_report_ = false;

  Mask live_ = 0;
  bool created_ = false;
  std::atomic<bool> thawed_ = false;
  absl::Status failure_;
  std::vector<std::shared_ptr<Caller>> frozen_;
  Verdict verdict_;
};

}  // namespace

Verdict Try(const Rig& rig, Board& board, const Scenario& scenario, const std::string& sabotage) {
  return Trial(rig, board, scenario, sabotage).Run();
}

}  // namespace cohort::test
