#include "pg/core/ledger.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "pg/core/errors.h"

namespace cohort::internal {
namespace {

thread_local const Resource::Releasing* releasing = nullptr;  // The innermost.

bool Holds(const Resources& resources, const Resource& wanted) { return AnyOf(resources)(wanted); }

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

std::vector<Ledger::Entry>::iterator Ledger::Find(const Resource& resource) {
  return std::ranges::find(entries_, &resource, [](const Entry& e) { return e.resource.get(); });
}

std::vector<Ledger::Entry>::const_iterator Ledger::Find(const Resource& resource) const {
  return std::ranges::find(entries_, &resource, [](const Entry& e) { return e.resource.get(); });
}

absl::Status Ledger::Enrol(std::shared_ptr<Resource> resource, Resources needs) {
  const std::lock_guard lock(mutex_);
  for (const auto& need : needs) {
    if (!need->live())
      return StaleError(
          absl::StrCat("\"", need->name(), "\" has been released; find the group again"));
  }
  entries_.push_back({.resource = std::move(resource), .needs = std::move(needs)});
  return absl::OkStatus();
}

void Ledger::Charge(const Resource& resource, std::shared_ptr<const SlotCharge> charge) {
  const std::lock_guard lock(mutex_);
  if (charge->slots > 0) Find(resource)->charges.push_back(std::move(charge));
}

void Ledger::ShareCharges(const Resource& from, const Resource& to) {
  const std::lock_guard lock(mutex_);
  Find(to)->charges = Find(from)->charges;
}

void Ledger::DropCharges(const Resource& resource) {
  const std::lock_guard lock(mutex_);
  Find(resource)->charges.clear();
}

Resources Ledger::Present() const {
  const std::lock_guard lock(mutex_);
  Resources present;
  for (const Entry& entry : entries_) {
    if (entry.resource->phase() != Resource::Phase::kGone) present.push_back(entry.resource);
  }
  return present;
}

Resources Ledger::Live() const {
  Resources live = Present();
  if (Resource::Releasing::here(this)) return live;
  std::erase_if(live, [](const auto& resource) { return !resource->live(); });
  return live;
}

Resources Ledger::NeedsOf(const Resource& resource) const {
  const std::lock_guard lock(mutex_);
  const auto entry = Find(resource);
  return entry == entries_.end() ? Resources() : entry->needs;
}

Resources Ledger::UsersOf(const Resource& resource) const {
  const std::lock_guard lock(mutex_);
  Resources users;
  for (const Entry& entry : entries_) {
    if (entry.resource->live() && Holds(entry.needs, resource)) users.push_back(entry.resource);
  }
  return users;
}

Resources Ledger::Claim(absl::FunctionRef<bool(const Resource&)> chosen) {
  const std::lock_guard lock(mutex_);
  Resources claimed;
  // What a resource needs was enrolled before it, so one pass finds all that hangs on a claim.
  for (const Entry& entry : entries_) {
    if (!entry.resource->live()) continue;
    if (!chosen(*entry.resource) && std::ranges::all_of(entry.needs, &Resource::live)) continue;
    entry.resource->phase_ = Resource::Phase::kClaimed;
    claimed.push_back(entry.resource);
  }
  return claimed;
}

Report::Item Ledger::Remove(Resource& resource, Report::Outcome outcome,
                            std::string_view ended_by) {
  const std::lock_guard lock(mutex_);
  const auto entry = Find(resource);
  Report::Item item = ItemOf(*entry);
  item.outcome = outcome;
  resource.ended_by_ = ended_by;
  resource.phase_ = Resource::Phase::kGone;
  entries_.erase(entry);
  return item;
}

Report::Item Ledger::SetAside(Resource& resource, std::string detail, std::string_view ended_by,
                              std::shared_ptr<Job> job) {
  const std::lock_guard lock(mutex_);
  Entry& entry = *Find(resource);
  entry.stranded = std::move(detail);
  entry.job = std::move(job);
  resource.ended_by_ = ended_by;
  resource.phase_ = Resource::Phase::kGone;
  return ItemOf(entry);
}

void Ledger::AddLeftover(std::string kind, std::string name, std::string detail,
                         std::shared_ptr<const SlotCharge> charge, std::shared_ptr<Job> job) {
  Entry entry{.resource = std::make_shared<Resource>(Resource::Stage::kName, std::move(kind),
                                                     std::move(name), ""),
              .stranded = std::move(detail),
              .job = std::move(job),
              .any_end_frees = true};
  entry.resource->phase_ = Resource::Phase::kGone;
  if (charge != nullptr) entry.charges.push_back(std::move(charge));
  const std::lock_guard lock(mutex_);
  entries_.push_back(std::move(entry));
}

void Ledger::Reap() {
  for (Entry& entry : entries_) {
    if (entry.job == nullptr || !entry.job->done()) continue;
    if (entry.any_end_frees || entry.job->status().ok()) {
      entry.resource = nullptr;
    } else {
      entry.stranded = entry.job->status().message();
      entry.job = nullptr;
      entry.reported = false;
    }
  }
  std::erase_if(entries_, [](const Entry& entry) { return entry.resource == nullptr; });
}

Report::Item Ledger::ItemOf(const Entry& entry) const {
  const Resource& resource = *entry.resource;
  Report::Item item{.kind = resource.kind(), .name = resource.name(), .site = resource.site()};
  for (const auto& charge : entry.charges) item.slots += charge->slots;
  // A dependent hangs on the groups that it needs; a communicator serves those that share its link.
  for (const auto& need : entry.needs) {
    if (need->kind() == "group") item.groups.push_back(need->name());
    if (resource.stage() != Resource::Stage::kCommunicator) continue;
    for (const Entry& other : entries_) {
      if (other.resource->kind() == "group" && Holds(other.needs, *need)) {
        item.groups.push_back(other.resource->name());
      }
    }
  }
  resource.Describe(item);
  if (resource.phase() == Resource::Phase::kClaimed) item.outcome = Report::kReleasing;
  if (!entry.stranded.empty()) {
    item.outcome = Report::kStranded;
    item.detail = entry.stranded;
  }
  return item;
}

Report::Item Ledger::Describe(const Resource& resource) const {
  const std::lock_guard lock(mutex_);
  return ItemOf(*Find(resource));
}

std::vector<Report::Item> Ledger::Inventory() {
  const std::lock_guard lock(mutex_);
  Reap();
  std::vector<Report::Item> items;
  for (const Entry& entry : entries_) {
    if (!entry.resource->kind().empty()) items.push_back(ItemOf(entry));
  }
  return items;
}

std::vector<Report::Item> Ledger::Remainder(const Resources& listed) {
  const std::lock_guard lock(mutex_);
  Reap();
  std::vector<Report::Item> items;
  for (Entry& entry : entries_) {
    if (!entry.resource->kind().empty() && !entry.reported && !Holds(listed, *entry.resource)) {
      items.push_back(ItemOf(entry));
    }
    entry.reported = !entry.stranded.empty() && entry.job == nullptr;
  }
  return items;
}

double Ledger::SlotShare() {
  const std::lock_guard lock(mutex_);
  Reap();
  std::set<const SlotCharge*> counted;
  double share = 0;
  for (const Entry& entry : entries_) {
    for (const auto& charge : entry.charges) {
      if (counted.insert(charge.get()).second) share += 1.0 * charge->slots / charge->members;
    }
  }
  return share;
}

std::string Ledger::SlotHolders() {
  constexpr size_t kMostNamed = 12;
  std::vector<std::string> holders;
  for (const Report::Item& item : Inventory()) {
    if (item.slots == 0) continue;
    holders.push_back(absl::StrCat(item.kind, " \"", item.name, "\" ", item.slots));
  }
  if (const size_t all = holders.size(); all > kMostNamed) {
    holders.resize(kMostNamed);
    holders.push_back(absl::StrCat("and ", all - kMostNamed, " more"));
  }
  return holders.empty() ? "none" : absl::StrJoin(holders, ", ");
}

}  // namespace cohort::internal
