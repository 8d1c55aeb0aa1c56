#include "tests/coordination/simulation.h"

#include <algorithm>
#include <map>
#include <ostream>
#include <queue>

#include "pg/coordination/errors.h"
#include "tests/coordination/network.h"

namespace cohort::test {
namespace {

using internal::AnyAmong;
using internal::RanksText;
using internal::Without;

// A rank in a call steps at least this often. The library's do so every few milliseconds.
constexpr absl::Duration kLongestStep = absl::Milliseconds(50);

struct Rank {
  std::unique_ptr<Program> program;
  Instant wake = Instant::Never();  // Its one event in the queue that counts.
  Instant next_step;
  Instant frozen_until;
  absl::Duration lateness;  // Before its next call.
  int packets = 0;
  int calls = 0;
  bool dead = false;
  // The latest stretch in which it could not answer, and the end of the latest that was long.
  Instant mute_since;
  Instant mute_until;
  Instant excused_until = Instant::LongAgo();
};

class Simulation {
 public:
  Simulation(const Scenario& scenario, PlantedBug bug, std::ostream* log)
      : scenario_(scenario),
        bound_(internal::Deadline({}, scenario.timeout).answer_bound()),
        log_(log),
        network_(scenario),
        ranks_(scenario.size) {
    network_.log = log;
    network_.on_sent = [this](int rank) { StrikeAfter(rank, ++ranks_[rank].packets); };
    network_.on_arrival = [this](int rank, Instant when) { arrivals_.emplace(when, rank); };
    for (int rank = 0; rank < scenario.size; ++rank) {
      if (bug == PlantedBug::kLooksNotTaken) network_.links[rank]->Boast();
      ranks_[rank].program = std::make_unique<Program>(scenario, network_.links[rank], bug);
      ranks_[rank].lateness = network_.random.UpTo(scenario.skew);
    }
    for (const Fault& fault : scenario.faults) {
      if (fault.after_packets < 0) timed_faults_.emplace(fault.at, &fault);
    }
    views_[0] = Members::Range(0, scenario.size);
  }

  Outcome Run() {
    for (int rank = 0; rank < scenario_.size; ++rank) {
      StrikeAfter(rank, 0);
      Rest(rank);
      Schedule(rank);
    }
    while (!outcome_.violated && RunNextEvent()) {
    }
    if (!outcome_.violated) CheckTheEnd();
    outcome_.digest = network_.digest;
    outcome_.views = std::ssize(views_) - 1;
    return outcome_;
  }

 private:
  using Event = std::pair<Instant, int>;
  using Queue = std::priority_queue<Event, std::vector<Event>, std::greater<>>;

  static Instant Earliest(const Queue& queue) {
    return queue.empty() ? Instant::Never() : queue.top().first;
  }
  Instant now() const { return network_.now; }

  bool RunNextEvent() {
    const Instant fault_at =
        timed_faults_.empty() ? Instant::Never() : timed_faults_.begin()->first;
    const Instant next = std::min({fault_at, Earliest(wakes_), Earliest(arrivals_)});
    if (next == Instant::Never()) return false;
    network_.now = next;
    if (next == fault_at) {
      Strike(*timed_faults_.extract(timed_faults_.begin()).mapped());
      return true;
    }
    const bool arrival = next == Earliest(arrivals_);
    Queue& queue = arrival ? arrivals_ : wakes_;
    const int rank = queue.top().second;
    queue.pop();
    if (!arrival && ranks_[rank].wake != next) return true;
    if (!arrival) ranks_[rank].wake = Instant::Never();
    Visit(rank, arrival);
    Schedule(rank);
    return true;
  }

  void Schedule(int index) {
    Rank& rank = ranks_[index];
    if (rank.dead) return;
    const Instant link = network_.links[index]->next_event(rank.program->in_call());
    const Instant when = std::max({std::min(rank.next_step, link), rank.frozen_until, now()});
    if (when >= rank.wake) return;
    rank.wake = when;
    wakes_.emplace(when, index);
  }

  void Visit(int index, bool news) {
    Rank& rank = ranks_[index];
    Program& program = *rank.program;
    if (rank.dead || now() < rank.frozen_until) return;
    news |= network_.links[index]->Advance(program.in_call());
    if (rank.dead || (now() < rank.next_step && !(news && program.in_call()))) return;
    if (program.training()) program.Recover();
    if (program.stopped()) return Rest(index);
    const bool entering = !program.in_call();
    const std::optional<Program::Return> result = program.Step(now(), network_.random);
    if (rank.dead) return;
    if (!result) {
      const absl::Duration pause =
          entering ? absl::Microseconds(1)
                   : std::min(bound_ / internal::timing::kLooksInBound, kLongestStep);
      // With a store, each look brings a step.
      const bool has_store = scenario_.store_call[index] > absl::ZeroDuration();
      rank.next_step = now() + (has_store ? 2 * kLongestStep : pause);
      if (program.work_ends() > now())
        rank.next_step = std::min(rank.next_step, program.work_ends());
      return;
    }
    CheckReturn(index, *result);
    if (program.training()) trainers_.push_back(index);
    if (!result->status.ok() || (program.training() && HasLostAMember(program.view().members))) {
      AlertTrainers(index);
    }
    Rest(index);
  }

  // The rank is outside all calls, until its next one if it has one.
  void Rest(int index) {
    Rank& rank = ranks_[index];
    const bool idle = rank.program->stopped() || std::ranges::count(trainers_, index) > 0;
    const absl::Duration pause =
        rank.program->training() ? scenario_.timeout / 8 : std::exchange(rank.lateness, {});
    rank.next_step = idle ? Instant::Never() : now() + pause;
    if (!idle) Mute(index, rank.next_step);
    if (idle) idle_since_.try_emplace(index, now());
  }

  // A collective fails once a member is not training any more.
  bool HasLostAMember(const Members& members) const {
    return std::ranges::any_of(members.ToVector(), [&](int member) {
      const Program& program = *ranks_[member].program;
      return ranks_[member].dead || !(program.training() || program.committing());
    });
  }

  void AlertTrainers(int failed) {
    std::erase_if(trainers_, [&](int index) {
      Rank& rank = ranks_[index];
      if (!rank.program->view().members.Contains(failed)) return false;
      rank.next_step =
          now() + network_.random.UpTo(scenario_.timeout / 4) + std::exchange(rank.lateness, {});
      if (const auto since = idle_since_.extract(index))
        Mute(index, rank.next_step, since.mapped());
      Schedule(index);
      return true;
    });
  }

  // Stretches that follow closely count as one. Half the bound is left for the answer's way.
  void Mute(int index, Instant until, std::optional<Instant> since = std::nullopt) {
    Rank& rank = ranks_[index];
    const Instant from = since.value_or(now());
    if (until <= from) return;
    rank.mute_since = from > rank.mute_until + bound_ / 2 ? from : std::min(rank.mute_since, from);
    rank.mute_until = std::max(rank.mute_until, until);
    if (rank.mute_until - rank.mute_since >= bound_ / 2) rank.excused_until = rank.mute_until;
  }

  void StrikeAfter(int rank, int packets) {
    for (const Fault& fault : scenario_.faults) {
      if (fault.rank == rank && fault.after_packets == packets) Strike(fault);
    }
  }

  void Strike(const Fault& fault) {
    Rank& rank = ranks_[fault.rank];
    const Instant until = now() + fault.length;
    Log(fault.rank, absl::StrCat("suffers fault ", &fault - scenario_.faults.data()));
    switch (fault.kind) {
      case Fault::kDie:
        rank.dead = true;
        network_.links[fault.rank]->Sever();
        Mute(fault.rank, Instant::Never());
        return AlertTrainers(fault.rank);
      case Fault::kFreeze:
        rank.frozen_until = std::max(rank.frozen_until, until);
        return Mute(fault.rank, until);
      case Fault::kStall:
        network_.links[fault.rank]->Block(until);
        return Mute(fault.rank, until);
      case Fault::kStallAll:  // This excuses nobody's being named.
        for (const auto& link : network_.links) link->Block(until);
        return;
      case Fault::kPartition:
        if (now() < network_.partition_until) return;
        network_.partition_at_rank = fault.rank;
        network_.partition_until = until;
        for (int index = 0; index < scenario_.size; ++index) Mute(index, until);
        return;
      case Fault::kLate:
        rank.lateness += fault.length;
        return;
      default:
        return rank.program->Suffer(fault);
    }
  }

  void CheckReturn(int index, const Program::Return& result) {
    Rank& rank = ranks_[index];
    ++outcome_.calls;
    if (log_ != nullptr)
      Log(index, absl::StrCat("returns from ", result.call, ": ", result.status.ToString()));
    if (outcome_.first_error.empty()) outcome_.first_error = result.status.message();

    // What is left of the 2 s is for the abort. A rank that was frozen cannot help being late.
    const internal::Deadline deadline(result.began, scenario_.timeout);
    const Instant limit = rank.frozen_until > deadline.roll_call()
                              ? std::max(deadline.abort(), rank.frozen_until)
                              : deadline.roll_call();
    if (now() > limit + 2 * kLongestStep) {
      Violate(Check::kEndsInTime, index,
              absl::StrCat(result.call, " took ", absl::FormatDuration(now() - result.began)));
    }

    const Members absent = AbsentRanks(result.status);
    outcome_.verdicts += !absent.empty();
    // A rank that is told of its own loss may be hearing an old verdict, which was checked then.
    for (const int named : absent.Contains(index) ? std::vector<int>() : absent.ToVector()) {
      const auto idle = idle_since_.find(named);
      if (idle != idle_since_.end() && now() - idle->second >= bound_ / 2) continue;
      if (ranks_[named].excused_until >= result.began - scenario_.timeout) continue;
      Violate(Check::kNoLiveRankNamed, index, absl::StrCat("named the live rank ", named));
    }
    if (scenario_.promise == Scenario::kExactNames && ++rank.calls == 1 && absent != Dead()) {
      Violate(Check::kPromise, index, absl::StrCat("should have named ", RanksText(Dead())));
    }
    if (rank.program->training()) CheckView(index, rank.program->view());
  }

  void CheckView(int index, const internal::View& view) {
    const auto entry = views_.emplace(view.number, view.members).first;
    const auto disjoint = [&](auto other) { return !AnyAmong(view.members, other->second); };
    if (entry->second != view.members || (entry != views_.begin() && disjoint(std::prev(entry))) ||
        (std::next(entry) != views_.end() && disjoint(std::next(entry)))) {
      Violate(Check::kOneView, index,
              absl::StrCat("went on in a rival view of ", RanksText(view.members)));
    }
  }

  Members Dead() const {
    std::vector<int> dead;
    for (const Fault& fault : scenario_.faults) {
      if (ranks_[fault.rank].dead && std::ranges::count(dead, fault.rank) == 0)
        dead.push_back(fault.rank);
    }
    return *Members::Of(dead);
  }

  void CheckTheEnd() {
    const Members dead = Dead();
    const Members alive = Without(Members::Range(0, scenario_.size), dead);
    network_.on_sent = [](int) {};
    for (const int index : alive.ToVector()) {
      Program& program = *ranks_[index].program;
      outcome_.most_messages =
          std::max(outcome_.most_messages, program.mailbox().traffic().messages);
      if (scenario_.promise == Scenario::kRecovery &&
          !(program.training() && program.view().members == alive)) {
        Violate(Check::kPromise, index, absl::StrCat("is not training with ", RanksText(alive)));
      }
      program.End();
      network_.links[index]->Drain();
      program.mailbox().Fetch("").IgnoreError();
      if (program.mailbox().unfinished() > dead.size()) {
        Violate(Check::kNothingLeft, index, "still holds a rendezvous");
      }
    }
  }

  void Violate(Check check, int rank, const std::string& what) {
    if (outcome_.violated) return;
    outcome_.violated = check;
    outcome_.violation =
        absl::StrCat("at ", absl::FormatDuration(now() - Instant()), ", rank ", rank, " ", what);
  }

  void Log(int rank, const std::string& what) const {
    if (log_ != nullptr) *log_ << now() - Instant() << " rank " << rank << " " << what << "\n";
  }

  const Scenario& scenario_;
  const absl::Duration bound_;
  std::ostream* const log_;
  Network network_;
  std::vector<Rank> ranks_;
  Queue wakes_;
  Queue arrivals_;
  std::multimap<Instant, const Fault*> timed_faults_;
  std::vector<int> trainers_;          // Those that no failure has reached yet.
  std::map<int, Instant> idle_since_;  // Those with no call in sight.
  std::map<int64_t, Members> views_;   // All that any rank has gone on in, by number.
  Outcome outcome_;
};

}  // namespace

Outcome Simulate(const Scenario& scenario, PlantedBug bug, std::ostream* log) {
  return Simulation(scenario, bug, log).Run();
}

}  // namespace cohort::test
