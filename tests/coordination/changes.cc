#include "tests/coordination/changes.h"

#include <algorithm>
#include <map>
#include <ostream>
#include <queue>

#include "absl/strings/str_join.h"
#include "pg/coordination/errors.h"
#include "tests/coordination/member.h"
#include "tests/coordination/network.h"

namespace cohort::test {
namespace {

// The library's ranks step three times as often. This is the longest that loses no listening time.
constexpr absl::Duration kTick = absl::Milliseconds(60);
constexpr absl::Duration kTimeToName = absl::Seconds(2);
constexpr absl::Duration kTimeToSettle = absl::Seconds(30);

class Job {
 public:
  Job(const Scenario& scenario, PlantedBug bug, std::ostream* log)
      : scenario_(scenario), bug_(bug), log_(log), network_(scenario), ranks_(scenario.size) {
    network_.log = log;
    for (int rank = 0; rank < scenario.size - scenario.joiners; ++rank) Start(rank);
    for (const Fault& fault : scenario.faults) {
      faults_.emplace(fault.at, &fault);
      const bool lasts = fault.kind != Fault::kDie && fault.kind < Fault::kLeave;
      quiet_at_ = std::max(quiet_at_, fault.at + (lasts ? fault.length : absl::ZeroDuration()));
    }
    CheckView(0);
  }

  Outcome Run() {
    for (Instant review; !outcome_.violated; review = review + 2 * kTick) {
      RunUntil(review);
      if (scenario_.promise == Scenario::kRecovery) CheckNaming();
      const std::string unrest = Unrest();
      if (review >= quiet_at_ && unrest.empty()) break;
      if (review > quiet_at_ + kTimeToSettle) Violate(Check::kEndsInTime, unrest);
    }
    if (scenario_.promise == Scenario::kRecovery) CheckThatItGoesOn();
    for (const Process& rank : ranks_) {
      if (rank.member == nullptr) continue;
      outcome_.most_messages =
          std::max(outcome_.most_messages, rank.member->mailbox().traffic().messages);
    }
    outcome_.digest = network_.digest;
    outcome_.views = std::ssize(views_) - 1;
    return outcome_;
  }

 private:
  struct Process {
    bool runs() const { return member != nullptr && !died && !member->stopped(); }

    std::unique_ptr<Member> member;
    std::optional<Instant> died;
    Instant next_step;
    Instant frozen_until;
    absl::Duration muted;  // In all.
    int64_t age = 0;       // Of its roster, when that was last checked.
    bool named = false;
  };
  using Wake = std::pair<Instant, int>;

  void Start(int rank) {
    if (bug_ == PlantedBug::kLooksNotTaken) network_.links[rank]->Boast();
    ranks_[rank].member =
        std::make_unique<Member>(scenario_, network_.links[rank], bug_, network_.now);
    ranks_[rank].next_step = network_.now + network_.random.UpTo(kTick);
    wakes_.emplace(ranks_[rank].next_step, rank);
  }

  void RunUntil(Instant end) {
    while (!outcome_.violated) {
      const Instant fault_at = faults_.empty() ? Instant::Never() : faults_.begin()->first;
      const Instant next =
          std::min(fault_at, wakes_.empty() ? Instant::Never() : wakes_.top().first);
      network_.now = std::min(next, end);
      if (next > end) return;
      if (next == fault_at) {
        Strike(*faults_.extract(faults_.begin()).mapped());
      } else {
        const int rank = wakes_.top().second;
        wakes_.pop();
        Visit(rank);
      }
    }
  }

  // A rank that has stopped still sends what it has queued.
  void Visit(int index) {
    Process& rank = ranks_[index];
    Link& link = *network_.links[index];
    const Instant now = network_.now;
    if (rank.died) return;
    if (now >= rank.frozen_until) {
      link.Advance(rank.runs());
      if (now >= rank.next_step && rank.runs()) Step(index);
    }
    const Instant next =
        std::min(rank.runs() ? rank.next_step : Instant::Never(), link.next_event(rank.runs()));
    if (next != Instant::Never()) wakes_.emplace(std::max(next, rank.frozen_until), index);
  }

  void Step(int index) {
    Process& rank = ranks_[index];
    rank.next_step = network_.now + kTick - network_.random.UpTo(kTick / 8);
    const std::optional<absl::Status> ended = rank.member->Step(network_.now, surroundings_);
    if (ended) {
      ++outcome_.calls;
      if (log_ != nullptr)
        Log(index, absl::StrCat("ends a try: ", ended->ToString(), "; its view is ",
                                rank.member->view().number, ", of ",
                                absl::StrJoin(rank.member->view().Places(), " ")));
      CheckView(index);
    }
    const internal::Roster& roster = rank.member->mailbox().roster();
    if (const int64_t age = roster.count().age; std::exchange(rank.age, age) == age) return;
    for (const int lost : roster.lost().ToVector()) {
      Process& named = ranks_[lost];
      if (std::exchange(named.named, true)) continue;
      ++outcome_.verdicts;
      Log(index, absl::StrCat("names ", lost));
      if (named.runs() && named.muted < internal::timing::kSilence / 2) {
        Violate(Check::kNoLiveRankNamed,
                absl::StrCat("rank ", index, " named the live rank ", lost));
      }
    }
  }

  void Strike(const Fault& fault) {
    Process& rank = ranks_[fault.rank];
    const Instant until = network_.now + fault.length;
    Log(fault.rank, absl::StrCat("suffers fault ", &fault - scenario_.faults.data()));
    if (fault.kind == Fault::kJoin) {
      Start(fault.rank);
      surroundings_.door.push_back(fault.rank);
    } else if (fault.kind == Fault::kStallAll) {  // This excuses nobody's being named.
      for (const auto& link : network_.links) link->Block(until);
    } else if (fault.kind == Fault::kPartition && network_.now >= network_.partition_until) {
      network_.partition_at_rank = fault.rank;
      network_.partition_until = until;
      for (Process& each : ranks_) each.muted += fault.length;
    } else if (!rank.runs() || fault.kind == Fault::kPartition) {
      return;
    } else if (fault.kind == Fault::kDie) {
      rank.died = network_.now;
      network_.links[fault.rank]->Sever();
    } else if (fault.kind == Fault::kLeave) {
      rank.member->Leave();
    } else {
      rank.muted += fault.length;
      if (fault.kind == Fault::kStall) network_.links[fault.rank]->Block(until);
      if (fault.kind == Fault::kFreeze) rank.frozen_until = std::max(rank.frozen_until, until);
    }
  }

  // What has not come to rest, if anything. A joiner whose request was lost would time out.
  std::string Unrest() {
    surroundings_.anyone_admits = std::ranges::any_of(
        ranks_, [](const Process& rank) { return rank.runs() && rank.member->admits(); });
    const Member* first = nullptr;
    for (int index = 0; index < scenario_.size; ++index) {
      if (!ranks_[index].runs()) continue;
      const Member& member = *ranks_[index].member;
      const Members present = member.mailbox().roster().present();
      if (present.empty()) continue;
      const auto because = [&](const char* what) { return absl::StrCat("rank ", index, what); };
      if (!member.training() && !member.standing_by()) return because(" is still in a change");
      if (member.wants_to_leave() && member.view().number >= 0) return because(" cannot leave");
      for (int place = 0; place < present.size(); ++place) {
        if (!ranks_[present[place]].runs()) return because(" has not heard of a loss");
      }
      if (!member.training()) continue;
      if (!surroundings_.door.empty()) return because(" admits nobody");
      if (first == nullptr) first = &member;
      if (member.view().number != first->view().number) return because(" trains in another view");
      if (first != &member) continue;
      for (const int peer : member.view().members.ToVector()) {
        if (!ranks_[peer].runs() || !ranks_[peer].member->training())
          return because(" trains without a peer");
      }
    }
    return "";
  }

  // A joiner's clock starts only when it is admitted, and ranks may hide one another at first.
  void CheckNaming() {
    const int founders = scenario_.size - scenario_.joiners;
    for (int dead = 0; dead < founders; ++dead) {
      const std::optional<Instant>& died = ranks_[dead].died;
      if (!died || network_.now < *died + kTimeToName || !IsWatched(dead)) continue;
      for (int rank = 0; rank < founders; ++rank) {
        if (!ranks_[rank].runs() || ranks_[rank].member->mailbox().roster().IsGone(dead)) continue;
        Violate(Check::kPromise,
                absl::StrCat("rank ", rank, " does not know that ", dead, " is dead"));
      }
    }
  }

  // The promise is for one rank, or for a run of them that is a quarter of the job at most.
  bool IsWatched(int dead) const {
    const auto at_once = [&](const Fault& fault) {
      return fault.kind == Fault::kDie && fault.at == ranks_[dead].died;
    };
    const size_t faults = scenario_.faults.size();
    return faults == 1 || (faults > 3 && std::ranges::all_of(scenario_.faults, at_once));
  }

  void CheckThatItGoesOn() {
    const int gone = std::ranges::count_if(
        scenario_.faults, [](const Fault& fault) { return fault.kind != Fault::kJoin; });
    const int founders = scenario_.size - scenario_.joiners;
    if (2 * gone >= founders || gone >= founders - scenario_.spares) return;
    const auto trains = [](const Process& rank) { return rank.runs() && rank.member->training(); };
    if (std::ranges::none_of(ranks_, trains)) Violate(Check::kPromise, "the job has stopped");
  }

  void CheckView(int index) {
    const internal::View& view = ranks_[index].member->view();
    if (view.number < 0) return;
    const auto entry = views_.emplace(view.number, view).first;
    const auto disjoint = [&](auto other) {
      const auto shares = [&](const Members& some) {
        return internal::AnyAmong(some, other->second.members) ||
               internal::AnyAmong(some, other->second.spares);
      };
      return !shares(view.members) && !shares(view.spares);
    };
    if (entry->second.Encode() != view.Encode() ||
        (entry != views_.begin() && disjoint(std::prev(entry))) ||
        (std::next(entry) != views_.end() && disjoint(std::next(entry)))) {
      Violate(Check::kOneView, absl::StrCat("rank ", index, " went on in a rival view of ",
                                            internal::RanksText(view.members)));
    }
  }

  void Violate(Check check, const std::string& what) {
    if (outcome_.violated) return;
    outcome_.violated = check;
    outcome_.violation =
        absl::StrCat("at ", absl::FormatDuration(network_.now - Instant()), ", ", what);
  }

  void Log(int rank, const std::string& what) const {
    if (log_ != nullptr)
      *log_ << network_.now - Instant() << " rank " << rank << " " << what << "\n";
  }

  const Scenario& scenario_;
  const PlantedBug bug_;
  std::ostream* const log_;
  Network network_;
  std::vector<Process> ranks_;
  Member::Surroundings surroundings_;
  std::priority_queue<Wake, std::vector<Wake>, std::greater<>> wakes_;
  std::multimap<Instant, const Fault*> faults_;
  Instant quiet_at_;
  std::map<int64_t, internal::View> views_;  // All that any rank has committed, by number.
  Outcome outcome_;
};

}  // namespace

Outcome SimulateChanges(const Scenario& scenario, PlantedBug bug, std::ostream* log) {
  return Job(scenario, bug, log).Run();
}

}  // namespace cohort::test
