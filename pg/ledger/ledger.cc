#include "pg/ledger/ledger.h"

#include <algorithm>

#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

using Phase = Resource::Phase;

thread_local const Resource::Releasing* releasing = nullptr;  // The innermost.

}  // namespace

Resource::Releasing::Releasing(const Ledger* ledger) : ledger_(ledger), outer_(releasing) {
  releasing = this;
}

Resource::Releasing::~Releasing() { releasing = outer_; }

bool Resource::Releasing::here(const Ledger* ledger) {
  const Releasing* one = releasing;
  while (one != nullptr && one->ledger_ != ledger) one = one->outer_;
  return one != nullptr;
}

absl::Status Resource::NotLive() const {
  const bool gone = phase_ == Phase::kGone;
  if (!gone && releasing != nullptr) return absl::OkStatus();
  return StaleError(
      absl::StrCat(kind_, " \"", name_, "\" is stale: ",
                   gone ? absl::StrCat("it was released by ", ended_by_) : "it is being released",
                   "; use a handle from the current lifetime"));
}

absl::Status Ledger::Add(std::shared_ptr<Resource> resource, const char* type, Resources needs,
                         uint64_t key) {
  const MutexLock lock(mutex_);
  for (const auto& need : needs) {
    if (need->live()) continue;
    return StaleError(
        absl::StrCat("\"", need->name(), "\" has been released; find the group again"));
  }
  const int64_t number = resource->number_ = next_number_++;
  resource->type_ = type;
  for (const auto& need : needs) entries_.at(need->number_).users.insert(number);
  by_type_and_key_.emplace(type, key, number);
  entries_.emplace(number, Entry{std::move(resource), std::move(needs), key});
  return absl::OkStatus();
}

void Ledger::Erase(int64_t number) {
  const Entry entry = std::move(entries_.extract(number).mapped());
  for (const auto& need : entry.needs) {
    const auto needed = entries_.find(need->number_);
    if (needed != entries_.end()) needed->second.users.erase(number);
  }
  by_type_and_key_.erase({entry.resource->type_, entry.key, number});
  stranded_.erase(number);
  leases_.erase(number);
}

void Ledger::SetKey(const Resource& resource, uint64_t key) {
  const MutexLock lock(mutex_);
  const uint64_t old = std::exchange(entries_.at(resource.number_).key, key);
  by_type_and_key_.erase({resource.type_, old, resource.number_});
  by_type_and_key_.emplace(resource.type_, key, resource.number_);
}

void Ledger::Move(const Resource& resource, const Resource& from,
                  const std::shared_ptr<Resource>& to) {
  const MutexLock lock(mutex_);
  for (auto& need : entries_.at(resource.number_).needs) {
    if (need.get() == &from) need = to;
  }
  entries_.at(from.number_).users.erase(resource.number_);
  entries_.at(to->number_).users.insert(resource.number_);
}

Resources Ledger::Select(const char* type, std::optional<uint64_t> key, bool claimed_too) const {
  const MutexLock lock(mutex_);
  Resources found;
  const auto end = by_type_and_key_.upper_bound({type, key.value_or(UINT64_MAX), INT64_MAX});
  for (auto at = by_type_and_key_.lower_bound({type, key.value_or(0), 0}); at != end; ++at) {
    const auto& resource = entries_.at(std::get<2>(*at)).resource;
    if (claimed_too ? resource->phase() != Phase::kGone : resource->live())
      found.push_back(resource);
  }
  std::ranges::sort(found, {}, &Resource::number_);
  return found;
}

std::shared_ptr<Resource> Ledger::SelectNewest(const char* type, uint64_t key) const {
  const MutexLock lock(mutex_);
  const auto first = by_type_and_key_.lower_bound({type, key, 0});
  for (auto at = by_type_and_key_.upper_bound({type, key, INT64_MAX}); at != first;) {
    const auto& resource = entries_.at(std::get<2>(*--at)).resource;
    if (resource->live()) return resource;
  }
  return nullptr;
}

Resources Ledger::NeedsOf(const Resource& resource) const {
  const MutexLock lock(mutex_);
  return entries_.at(resource.number_).needs;
}

Resources Ledger::UsersOf(const Resource& resource) const {
  const MutexLock lock(mutex_);
  Resources users;
  for (const int64_t number : entries_.at(resource.number_).users) {
    if (const auto& user = entries_.at(number).resource; user->live()) users.push_back(user);
  }
  return users;
}

bool Ledger::HasUser(const Resource& resource, const char* type) const {
  const MutexLock lock(mutex_);
  for (const int64_t number : entries_.at(resource.number_).users) {
    const Resource& user = *entries_.at(number).resource;
    if (user.type_ == type && user.live()) return true;
  }
  return false;
}

Resources Ledger::Claim(const Resources& roots) {
  const MutexLock lock(mutex_);
  Resources claimed;
  const auto claim = [&](const std::shared_ptr<Resource>& resource) {
    if (!resource->live()) return;
    resource->phase_ = Phase::kClaimed;
    claimed.push_back(resource);
  };
  std::ranges::for_each(roots, claim);
  for (size_t i = 0; i < claimed.size(); ++i) {  // The list grows meanwhile.
    for (const int64_t user : entries_.at(claimed[i]->number_).users) {
      claim(entries_.at(user).resource);
    }
  }
  std::ranges::sort(claimed, {}, &Resource::number_);
  return claimed;
}

Resources Ledger::ClaimAll() {
  Resources all;
  {
    const MutexLock lock(mutex_);
    for (const auto& [number, entry] : entries_) all.push_back(entry.resource);
  }
  return Claim(all);
}

Resources Ledger::ClaimRetries() {
  const MutexLock lock(mutex_);
  Reap();
  Resources claimed;
  for (const auto& [number, stranded] : stranded_) {
    if (stranded.retry) claimed.push_back(entries_.at(number).resource);
  }
  for (const auto& resource : claimed) stranded_.erase(resource->number_);
  return claimed;
}

void Ledger::End(Resource& resource, std::string_view ended_by) {
  if (resource.phase_ == Phase::kGone) return;
  resource.ended_by_ = ended_by;
  resource.phase_ = Phase::kGone;
}

Report::Item Ledger::Remove(Resource& resource, Report::Outcome outcome,
                            std::string_view ended_by) {
  const MutexLock lock(mutex_);
  Report::Item item = ItemOf(resource.number_);
  item.outcome = outcome;
  End(resource, ended_by);
  Erase(resource.number_);
  return item;
}

Report::Item Ledger::Strand(Resource& resource, Stranded stranded, std::string_view ended_by) {
  const MutexLock lock(mutex_);
  stranded_[resource.number_] = std::move(stranded);
  End(resource, ended_by);
  return ItemOf(resource.number_);
}

Report::Item Ledger::MarkStranded(Resource& resource, std::string detail, std::string_view ended_by,
                                  std::shared_ptr<Work> work) {
  return Strand(resource, {.detail = std::move(detail), .work = std::move(work)}, ended_by);
}

Report::Item Ledger::MarkForRetry(Resource& resource, std::string_view why,
                                  std::string_view ended_by) {
  return Strand(resource,
                {.detail = absl::StrCat(why, ". The next teardown tries again"), .retry = true},
                ended_by);
}

void Ledger::AddLeftover(Leftover leftover) {
  const auto resource = std::make_shared<Resource>(ReleasePolicy(), std::move(leftover.kind),
                                                   std::move(leftover.name), "");
  resource->phase_ = Phase::kGone;
  const MutexLock lock(mutex_);
  const int64_t number = resource->number_ = next_number_++;
  entries_.emplace(number, Entry{resource});
  stranded_[number] = {.detail = std::move(leftover.detail),
                       .work = std::move(leftover.work),
                       .any_end_frees = true,
                       .outcome = leftover.outcome,
                       .present = std::move(leftover.present)};
  if (leftover.lease.slots > 0)
    leases_.emplace(number, std::make_shared<SlotLease>(leftover.lease));
}

std::function<void(Leftover)> Ledger::LeftoverSink() {
  return [weak = weak_from_this()](Leftover leftover) {
    if (const std::shared_ptr<Ledger> ledger = weak.lock())
      ledger->AddLeftover(std::move(leftover));
  };
}

void Ledger::Reap() {
  std::vector<int64_t> freed;
  for (auto& [number, stranded] : stranded_) {
    if (stranded.present != nullptr && !*stranded.present) freed.push_back(number);
    if (stranded.work == nullptr || !stranded.work->done()) continue;
    const absl::Status status = stranded.work->status();
    if (stranded.any_end_frees || status.ok()) {
      freed.push_back(number);
    } else {
      stranded = {.detail = std::string(status.message()),
                  .retry = absl::IsResourceExhausted(status) &&
                           entries_.at(number).resource->policy().repeatable};
    }
  }
  for (const int64_t number : freed) Erase(number);
}

Report::Item Ledger::ItemOf(int64_t number) const {
  const Entry& entry = entries_.at(number);
  const Resource& resource = *entry.resource;
  Report::Item item{.kind = resource.kind(), .name = resource.name(), .site = resource.site()};
  item.slots = Slots(number);
  // A dependent hangs on what it needs. A communicator serves the others that need what it needs.
  for (const auto& need : entry.needs) {
    if (need->names_others()) item.groups.push_back(need->name());
    const auto needed = entries_.find(need->number_);
    if (resource.policy().stage != ReleasePolicy::kCommunicator || needed == entries_.end())
      continue;
    for (const int64_t user : needed->second.users) {
      const Resource& other = *entries_.at(user).resource;
      if (other.names_others()) item.groups.push_back(other.name());
    }
  }
  resource.Describe(item);
  if (const auto stranded = stranded_.find(number); stranded != stranded_.end()) {
    item.outcome = stranded->second.outcome;
    item.detail = stranded->second.detail;
  } else if (!resource.live()) {
    item.outcome = Report::kReleasing;
  }
  return item;
}

Report::Item Ledger::Describe(const Resource& resource) const {
  const MutexLock lock(mutex_);
  return ItemOf(resource.number_);
}

std::vector<Report::Item> Ledger::Inventory() {
  const MutexLock lock(mutex_);
  Reap();
  std::vector<Report::Item> items;
  for (const auto& [number, entry] : entries_) {
    if (!entry.resource->kind().empty()) items.push_back(ItemOf(number));
  }
  return items;
}

std::vector<Report::Item> Ledger::Remainder(const Resources& listed, bool only_stranded) {
  const MutexLock lock(mutex_);
  Reap();
  std::set<int64_t> wanted;
  if (!only_stranded) {
    for (const auto& [number, entry] : entries_) wanted.insert(wanted.end(), number);
  }
  for (auto& [number, stranded] : stranded_) {
    if (stranded.outcome != Report::kStranded) continue;
    if (std::exchange(stranded.reported, stranded.work == nullptr && !stranded.retry)) {
      wanted.erase(number);
    } else {
      wanted.insert(number);
    }
  }
  for (const auto& resource : listed) wanted.erase(resource->number_);
  std::vector<Report::Item> items;
  for (const int64_t number : wanted) {
    if (!entries_.at(number).resource->kind().empty()) items.push_back(ItemOf(number));
  }
  return items;
}

void Ledger::Lease(const Resource& resource, SlotLease lease) {
  const MutexLock lock(mutex_);
  if (lease.slots > 0) leases_.emplace(resource.number_, std::make_shared<SlotLease>(lease));
}

void Ledger::ShareLeases(const Resource& from, const Resource& to) {
  const MutexLock lock(mutex_);
  for (auto at = leases_.lower_bound(from.number_);
       at != leases_.end() && at->first == from.number_; ++at) {
    leases_.emplace(to.number_, at->second);
  }
}

void Ledger::EndLeases(const Resource& resource) {
  const MutexLock lock(mutex_);
  leases_.erase(resource.number_);
}

int Ledger::Slots(int64_t number) const {
  int slots = 0;
  for (auto [at, end] = leases_.equal_range(number); at != end; ++at) slots += at->second->slots;
  return slots;
}

int Ledger::SlotsOf(const Resource& resource) const {
  const MutexLock lock(mutex_);
  return Slots(resource.number_);
}

double Ledger::SlotsHeld() {
  const MutexLock lock(mutex_);
  Reap();
  std::set<const SlotLease*> counted;
  double held = 0;
  for (const auto& [number, lease] : leases_) {
    if (counted.insert(lease.get()).second) held += 1.0 * lease->slots / lease->members;
  }
  return held;
}

}  // namespace cohort::internal
