#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "gpu/device.h"
#include "pg/attachment.h"
#include "pg/core/communicator.h"
#include "pg/core/core.h"
#include "pg/core/hot_path.h"
#include "pg/core/meeting.h"
#include "pg/group.h"
#include "topology/layout.h"

// The ledger's bookkeeping entries. An arrow reads "needs":
//
//   dependent -> group -> link <- communicator
//                group -> scope       (a layout's)
//                group <- scope       (a further group's)

namespace cohort::internal {

// What the groups that share a communicator point to. It outlasts the communicator, which is absent
// while it is lazy or released by Suspend, and until a one-member group is asked for its handle.
class Link : public Resource {
 public:
  enum class Sleep { kAwake, kUnmade, kSuspended, kReleased };

  Link(CommunicatorSpec spec, std::string lane, std::shared_ptr<const gpu::Device> device)
      : Resource(Stage::kName, "", spec.name, spec.site),
        spec(std::move(spec)),
        lane(std::move(lane)),
        device_(std::move(device)) {}

  bool alone() const { return spec.members.size() == 1; }

  std::shared_ptr<Communicator> communicator() const {
    const std::lock_guard lock(mutex_);
    return communicator_ && communicator_->phase() != Phase::kGone ? communicator_ : nullptr;
  }
  void set_communicator(std::shared_ptr<Communicator> communicator) {
    const std::lock_guard lock(mutex_);
    communicator_ = std::move(communicator);
  }
  // Null on the host backend, and once released.
  std::shared_ptr<const gpu::Device> device() const {
    const std::lock_guard lock(mutex_);
    return device_;
  }

  absl::Status Release(bool /*forced*/) override {
    const std::lock_guard lock(mutex_);
    communicator_.reset();
    device_.reset();
    return absl::OkStatus();
  }

  const CommunicatorSpec spec;
  std::atomic<Sleep> sleep = Sleep::kAwake;
  std::atomic<bool> binds_multicast = false;
  std::mutex stream_mutex;
  Stream stream = nullptr;  // Made on demand, under the mutex. A ledger entry owns it.

  // For whoever has the turn.
  std::string lane;
  bool deny_nvls = false;
  bool idle = false;
  int64_t last_layout = 0;  // The number of the latest layout that used it; 0 if none did.

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<const gpu::Device> device_;
};

// What one collective call made, and the meeting at which its members will release it.
class Scope : public Resource {
 public:
  explicit Scope(std::shared_ptr<Meeting> farewell, std::optional<Layout> layout = std::nullopt)
      : Resource(Stage::kName, "", "scope", ""),
        farewell(std::move(farewell)),
        layout(std::move(layout)) {}

  const std::shared_ptr<Meeting> farewell;
  const std::optional<Layout> layout;
};

}  // namespace cohort::internal

namespace cohort {

class Group::State : public internal::Resource {
 public:
  enum Origin { kLayout, kFurther, kDefault, kBorrowed };

  State(internal::Core& core, Origin origin, std::string name, std::string site,
        std::shared_ptr<internal::Link> link)
      : Resource(Stage::kName, "group", std::move(name), std::move(site)),
        core(core.weak_from_this()),
        origin(origin),
        link(std::move(link)) {}

  // OK while the group takes work.
  absl::Status Awake() const {
    return !live() || link->sleep == internal::Link::Sleep::kAwake ? Usable() : Asleep();
  }

  // Destroy leaves these alone.
  bool spared() const { return origin == kDefault || origin == kBorrowed; }
  const Members& members() const { return link->spec.members; }

  const std::weak_ptr<internal::Core> core;
  const Origin origin;
  const std::shared_ptr<internal::Link> link;
  std::atomic<int64_t> deadline_nanos = 0;  // Of its collectives; 0 means the registry's.
  // Alike on all members, it tells live groups of one name and the same members apart.
  int64_t namesake = 0;
  // Set on a default group while "all ranks" means others than its members.
  std::atomic<bool> displaced = false;

 private:
  COHORT_COLD absl::Status Asleep() const {
    return absl::FailedPreconditionError("group \"" + name() + "\" is asleep; call Resume");
  }
};

class Attachment::State {
 public:
  std::weak_ptr<internal::Core> core;
  internal::Resources parts;  // Never empty.
};

// The way between public handles and the ledger's entries.
struct Handles {
  using GroupState = Group::State;
  using AttachmentState = Attachment::State;

  static Group Of(std::shared_ptr<GroupState> state) { return Group(std::move(state)); }
  static const AttachmentState* StateOf(const Attachment& handle) { return handle.state_.get(); }
};

namespace internal {

using Links = std::vector<std::shared_ptr<Link>>;
using GroupState = Handles::GroupState;

// Puts links of any origin into an order that all ranks share.
inline void SortAlike(Links& links) {
  std::ranges::sort(links, {}, [](const auto& link) { return link->spec.id; });
}

// The live links whose members all take part in calls over "all ranks", in the order of SortAlike.
inline Links LinksOfAllRanks(const Core& core) {
  Links links = Only<Link>(core.ledger.Live());
  if (core.ranks.size() < core.info.size) {
    std::erase_if(links, [&](const auto& link) {
      return !std::ranges::all_of(link->spec.members.ToVector(),
                                  [&](int rank) { return core.ranks.Contains(rank); });
    });
  }
  SortAlike(links);
  return links;
}

// The scope of the live layout, or null.
inline std::shared_ptr<Scope> LayoutScope(const Core& core) {
  for (const auto& scope : Only<Scope>(core.ledger.Live())) {
    if (scope->layout) return scope;
  }
  return nullptr;
}

}  // namespace internal
}  // namespace cohort
