#include "pg/lifecycle/releaser.h"

#include <algorithm>

#include "base/status.h"
#include "pg/lifecycle/teardown.h"

namespace cohort::internal {
namespace {

Instant FreeingDeadline(Call& call) { return std::max(call.deadline().work(), call.BeginAbort()); }

// What is stranded is in the ledger still, and reaches a report from there.
void AddReleased(const Report& from, Report& to) {
  std::ranges::copy_if(from.items, std::back_inserter(to.items), [](const Report::Item& item) {
    return item.outcome == Report::kReleased || item.outcome == Report::kAborted;
  });
  to.error.Update(from.error);
  if (from.verified && to.verified) to.verified->Update(*from.verified);
}

void AddRest(Ledger& ledger, const Resources& listed, bool only_stranded, Instant began,
             Report& report) {
  std::ranges::move(ledger.Remainder(listed, only_stranded), std::back_inserter(report.items));
  report.elapsed = Now() - began;
}

}  // namespace

void AddRemainder(Call& call, const Resources& listed, Report& report, bool only_stranded) {
  AddRest(call.ledger(), listed, only_stranded, call.began(), report);
}

void Releaser::Begin(Call& call, const Order& order, Teardown& teardown, bool free_later) {
  const absl::Status forced =
      order.forced.ok() ? teardown.GoInGoodOrder(call, order.where) : order.forced;
  Ledger& ledger = call.ledger();
  // A waiting Abort wants everything gone, and to do it in two goes could block: freeing one
  // communicator waits for the kernels of all.
  const bool everything = !forced.ok() && !call.interruption().ok();
  if (!forced.ok()) {
    const Resources more = everything ? ledger.ClaimAll() : ledger.Claim(order.spared);
    teardown.Add(more);
    teardown.Add(table_.ClaimFamilies(Joined(order.claimed, more)));
    teardown.Add(ledger.ClaimRetries());
    teardown.GoByForce(call, options_, order.where, forced, free_later && !everything);
    teardown.EndHandles();
    if (everything && !free_later) KeepUnreported(teardown.report());
  } else if (const Resources retries = ledger.ClaimRetries(); !retries.empty()) {
    // Their peers have moved on, so only force can release them.
    Teardown again(call, options_, retries);
    again.GoByForce(call, options_, {}, absl::AbortedError("an earlier teardown left it"));
    AddReleased(again.report(), teardown.report());
  }
  for (const auto& idle : order.lists_idle ? table_.idle() : SharedList()) {
    if (const auto made = idle->communicator()) {
      teardown.report().items.push_back(ledger.Describe(*made));
    }
  }
}

Report Releaser::Run(Call& call, const Order& order) {
  Teardown teardown(call, options_, order.claimed);
  Begin(call, order, teardown);
  teardown.Free(FreeingDeadline(call));
  teardown.AuditSurvivors();
  teardown.EndHandles();
  teardown.report().elapsed = Now() - call.began();
  return std::move(teardown.report());
}

std::shared_future<Report> Releaser::RunInBackground(Call& call, const Order& order) {
  const auto teardown = std::make_shared<Teardown>(call, options_, order.claimed);
  Begin(call, order, *teardown);
  teardown->EndHandles();
  AddUnreported(call, teardown->report());
  return FreeInBackground(
      call, teardown, FreeingDeadline(call),
      [ledger = call.ledger().shared_from_this(), listed = order.claimed, began = call.began()](
          Report& report) { AddRest(*ledger, listed, /*only_stranded=*/true, began, report); });
}

void Releaser::AbortInBackground(Call& call, const Order& order) {
  const auto teardown = std::make_shared<Teardown>(call, options_, order.claimed);
  Begin(call, order, *teardown, /*free_later=*/true);
  unreported_.forced.Update(order.forced);
  unreported_later_.push_back(
      FreeInBackground(call, teardown, call.abort_deadline(), [](Report&) {}));
}

std::shared_future<Report> Releaser::FreeInBackground(Call& call,
                                                      const std::shared_ptr<Teardown>& teardown,
                                                      Instant until,
                                                      std::function<void(Report&)> amend) {
  const auto promise = std::make_shared<std::promise<Report>>();
  std::shared_future<Report> report = promise->get_future().share();
  const auto finish = [teardown, promise, amend = std::move(amend), until] {
    teardown->Free(until);
    amend(teardown->report());
    promise->set_value(std::move(teardown->report()));
    return absl::OkStatus();
  };
  // Not on the device: this thread gives the report in time, so it must make no call that can hang.
  const std::shared_ptr<Work> work = call.executor().pool.Start(
      "tearing down in the background", finish,
      teardown->empty() ? WorkerPool::kOnThisThread : WorkerPool::kAtOnce);
  if (work->Withdraw()) finish().IgnoreError();  // No thread was to be had.
  background_.push_back(work);
  return report;
}

void Releaser::RollBack(Call& call, const Resources& made, const absl::Status& cause) {
  Run(call, {.claimed = call.ledger().Claim(made), .forced = cause});
}

void Releaser::AbortUnused(Call& call, const absl::Status& cause) {
  Run(call, {.claimed = table_.ClaimWithUnused({}), .forced = cause});
}

absl::Status Releaser::ReleaseIdle(Call& call, const Members& ranks) {
  return Run(call, {.claimed = call.ledger().Claim(AsResources(table_.IdleAmong(ranks)))}).forced;
}

absl::Status Releaser::AbortAll(Call& call, const absl::Status& cause) {
  Run(call, {.claimed = call.ledger().ClaimAll(), .forced = cause});
  return Annotate("", cause, ". All groups have been aborted; initialize again");
}

size_t Releaser::InBackground() {
  std::erase_if(background_, std::mem_fn(&Work::done));
  return background_.size();
}

absl::Status Releaser::AwaitBackground(Call& call, size_t most) {
  return call.Await("waiting for a background teardown", [&] { return InBackground() <= most; });
}

void Releaser::JoinBackground(Instant until) {
  std::erase_if(background_, [&](const auto& work) { return work->Wait(until); });
}

void Releaser::KeepUnreported(const Report& report) {
  AddReleased(report, unreported_);
  unreported_.forced.Update(report.forced);
}

void Releaser::AddUnreported(Call& call, Report& report) {
  if (!call.interruption().ok()) return;  // The Abort that has interrupted it is the one to tell.
  const Instant until = call.abort_deadline();
  std::erase_if(unreported_later_, [&](const std::shared_future<Report>& later) {
    const absl::Duration patience = std::max(until - Now(), absl::ZeroDuration());
    if (later.wait_for(absl::ToChronoNanoseconds(patience)) != std::future_status::ready) {
      return false;
    }
    KeepUnreported(later.get());
    return true;
  });
  AddReleased(unreported_, report);
  report.forced.Update(std::exchange(unreported_, {}).forced);
}

void Releaser::ForgetUnreported() {
  unreported_ = {};
  unreported_later_.clear();
}

}  // namespace cohort::internal
