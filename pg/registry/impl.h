#pragma once

#include <exception>
#include <memory>
#include <optional>

#include "pg/lifecycle/communicator_factory.h"
#include "pg/registry.h"
#include "pg/registry/faults.h"
#include "pg/registry/further_groups.h"
#include "pg/registry/layouts.h"
#include "pg/registry/rank_changes.h"

namespace cohort {

// Owns all parts of a registry. Registry's methods begin a call, and hand it to the part that does
// the work. Deadlines start here and nowhere below, so a call has just one.
//
// Handles and the watchdog point to it weakly, so a call of theirs may outlast the Registry.
class Registry::Impl : public std::enable_shared_from_this<Impl> {
 public:
  using Call = internal::Call;
  using Deadline = internal::Deadline;
  using GroupState = internal::GroupState;

  // The transport must be connected.
  Impl(Options options, const std::shared_ptr<internal::Transport>& transport);

  // For a call that begins now: that of this thread's ScopedDeadline, or else of `timeout`.
  static Deadline NewDeadline(absl::Duration timeout);
  Deadline NewDeadline() const { return NewDeadline(options_.deadline); }

  // For group handles.
  absl::StatusOr<std::shared_ptr<internal::Communicator>> CommunicatorOf(const GroupState& group,
                                                                         const Deadline& deadline);
  absl::StatusOr<std::optional<int64_t>> AgreeOnReplay(const GroupState& group,
                                                       std::optional<int64_t> size);
  absl::Status CheckNotCutShort(const GroupState& group);
  internal::Faults& faults() { return faults_; }
  internal::Ledger& ledger() { return *ledger_; }
  const internal::MulticastBudget& budget() const { return budget_; }

 private:
  friend class Registry;

  using Order = internal::Releaser::Order;

  absl::StatusOr<std::unique_ptr<Call>> Begin(std::string name,
                                              Call::Kind kind = Call::kLifecycle) {
    return gate_.Begin(std::move(name), NewDeadline(), kind);
  }

  // What a public call is, for Perform.
  struct What {
    std::string_view name;
    std::string_view group = {};
    bool over_all_ranks = false;
    Call::Kind kind = Call::kLifecycle;
  };

  // Begins a call, runs `body` in it, and then tells on_event.
  template <typename Body>
  auto Perform(const What& what, Body body) {
    using Result = std::invoke_result_t<Body, Call&>;
    const internal::Instant began = internal::Now();
    Result result = [&]() -> Result {
      absl::StatusOr<std::unique_ptr<Call>> call = Begin(std::string(what.name), what.kind);
      if (call.ok() && what.over_all_ranks && !table_.active().Contains(info_.rank)) {
        call = NoPlace(what.name);
      }
      if (call.ok()) return body(**call);
      if constexpr (std::is_same_v<Result, Report>) {
        return Refused(call.status());
      } else if constexpr (std::is_same_v<Result, std::shared_future<Report>>) {
        return RefusedAtOnce(call.status());
      } else {
        return call.status();
      }
    }();
    faults_.TellOfCall(what.name, what.group, CauseOf(result), began);
    return result;
  }
  static Report Refused(const absl::Status& why);
  static std::shared_future<Report> RefusedAtOnce(const absl::Status& why);
  static absl::Status CauseOf(const std::shared_future<Report>& report) {
    const bool known = report.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    return known ? CauseOf(report.get()) : absl::OkStatus();
  }
  static absl::Status CauseOf(const absl::Status& status) { return status; }
  static absl::Status CauseOf(const Report& report) {
    return report.forced.ok() ? report.error : report.forced;
  }
  template <typename T>
  static absl::Status CauseOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  // registry.cc
  absl::Status Initialize(Call& call, const LayoutConfig& layout, const internal::View& over,
                          const Site& site);
  absl::Status NoPlace(std::string_view call) const;
  bool Owns(const std::weak_ptr<Impl>& owner) const { return owner.lock().get() == this; }
  static absl::Status Foreign(std::string_view name);
  // The groups' states, if all are live groups of this registry.
  absl::StatusOr<internal::GroupStates> StatesOf(absl::Span<const Group> groups) const;
  template <typename Handle>
  absl::StatusOr<Handle> HandleOn(absl::StatusOr<internal::Resources> parts);
  absl::StatusOr<Attachment> Register(internal::Registration::Kind kind,
                                      absl::Span<const Group> groups, void* buffer, size_t bytes,
                                      const Site& site);

  // startup.cc
  absl::Status Start(const Deadline& deadline, const absl::Status& bad_options);
  absl::Status Join(const Deadline& deadline);
  absl::Status PrepareSpare(const Deadline& deadline);
  absl::Status MakeAndDestroy(Call& call, const internal::RendezvousPtr& rendezvous,
                              const std::string& name, uint64_t id, const Members& ranks);

  // changes.cc
  absl::StatusOr<Change> ChangeRanks(std::string_view name,
                                     const internal::RankChanges::Request& request);
  // Attends changes of ranks until one gives what the role waits for, or the job ends.
  absl::StatusOr<Change> AttendChanges(const internal::RankChanges::Request& request,
                                       const Deadline& patience);

  // endings.cc
  absl::StatusOr<internal::Resources> Releasable(absl::Span<const Group> groups) const;
  internal::Resources EndedByDestroy();
  Order RecycleAll(Call& call);
  Report EndSome(const char* name, absl::FunctionRef<Order(Call&)> claim);
  Report Release(const internal::Resources& roots);
  std::shared_future<Report> EndInBackground(const char* name,
                                             absl::FunctionRef<Order(Call&)> claim);
  // Tears down, waits for background teardowns, and accounts for all that is left.
  Report EndAll(Call& call, const Order& order);
  Report Abort(std::string_view reason);
  void JoinAtExit();
  void Close();

  const int exceptions_at_start_ = std::uncaught_exceptions();
  const Options options_;
  Info info_;  // Fixed once Start has returned.

  const std::shared_ptr<internal::Mailbox> mailbox_;
  const std::shared_ptr<internal::FlightRecorder> recorder_;
  const std::shared_ptr<internal::Ledger> ledger_;
  const std::shared_ptr<internal::Fence> fence_;  // Null unless faults are contained.
  internal::Backends backends_;
  internal::CallGate gate_;
  internal::GroupTable table_;
  internal::Releaser releaser_;
  internal::MulticastBudget budget_;
  internal::Recycler recycler_;
  internal::CommunicatorFactory factory_;
  internal::Layouts layouts_;
  internal::FurtherGroups further_;
  internal::Faults faults_;
  internal::Admissions admissions_;
  internal::RankChanges changes_;
  std::optional<internal::ExitHook> exit_hook_;
};

}  // namespace cohort
