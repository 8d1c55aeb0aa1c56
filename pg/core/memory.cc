// What goes after the communicators: symmetric memory, staging pools and groups' streams.
#include "gpu/staging.h"
#include "nvls/symmetric.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/process.h"
#include "pg/core/slots.h"
#include "pg/core/teardown.h"
#include "pg/core/wire.h"

namespace cohort {
namespace internal {
namespace {

// A meeting, as symmetric memory sees it.
class MeetingPeers : public nvls::Peers {
 public:
  MeetingPeers(Session& session, std::shared_ptr<Meeting> meeting)
      : session_(session), meeting_(std::move(meeting)) {}

  int rank() const override { return *meeting_->members().PlaceOf(session_.core().info.rank); }
  int size() const override { return meeting_->members().size(); }
  absl::Time deadline() const override { return session_.work_deadline(); }

  absl::Status Run(std::function<absl::Status()> step) override {
    return session_.Run("allocating symmetric memory", std::move(step));
  }

  absl::StatusOr<std::vector<std::string>> Exchange(absl::StatusOr<std::string> mine) override {
    absl::StatusOr<std::vector<std::string>> all;
    if (!mine.ok()) {
      all = mine.status();
    } else {
      all = session_.Gather(
          *meeting_, {{"values", meeting_->members(), Writer().Int(rank()).Text(*mine).Take()}});
    }
    COHORT_RETURN_IF_ERROR(session_.Vote({meeting_}, all.status()));
    std::vector<std::string> values(size());
    for (Reader reader(all->front()); reader.more();) {
      const size_t place = reader.Int() % values.size();
      values[place] = reader.Text();
    }
    return values;
  }

 private:
  Session& session_;
  const std::shared_ptr<Meeting> meeting_;
};

class Symmetric : public Resource {
 public:
  Symmetric(const Core& core, std::string name, std::string site)
      : Resource(Stage::kMemory, "symmetric-memory", std::move(name), std::move(site)),
        gpu_(core.gpu),

        memory_(std::make_unique<nvls::SymmetricMemory>(core.gpu->device)) {}

  absl::Status Allocate(nvls::Peers& peers, size_t bytes, bool multicast) {
    COHORT_RETURN_IF_ERROR(memory_->Allocate(peers, bytes, multicast));
    view_ = {memory_->peers()[peers.rank()], memory_->peers(), memory_->multicast(),
             memory_->bytes()};
    bytes_ = view_.bytes;
    return absl::OkStatus();
  }

  const SymmetricBuffer::View& view() const { return view_; }

  absl::Status Release(bool forced) override {
    // An abort skips the drain, and unmapping memory under a kernel would fault the whole context.
    if (forced && bytes_ > 0) gpu_->Quiesce().IgnoreError();
    const absl::Status status = memory_->Release();
    memory_.reset();
    gpu_.reset();
    return status;
  }

  void Describe(Report::Item& item) const override { item.bytes = bytes_; }

 private:
  std::shared_ptr<Gpu> gpu_;

  std::unique_ptr<nvls::SymmetricMemory> memory_;
  SymmetricBuffer::View view_ = {};
  std::atomic<size_t> bytes_ = 0;
};

class StagingEntry : public Resource {
 public:
  StagingEntry(const Core& core, size_t capacity, std::string site)
      : Resource(Stage::kMemory, "staging", "staging", std::move(site)),
        patience_(*core.options.collective_deadline),
        pool_(std::make_shared<gpu::StagingPool>(core.gpu->device, capacity)) {}

  absl::Status Copy(void* destination, const void* source, size_t bytes, Stream stream) const {
    if (ProcessIsExiting()) return TooLateForCuda();
    const std::shared_ptr<gpu::StagingPool> staging = pool();
    COHORT_RETURN_IF_ERROR(Usable());
    if (staging == nullptr) return StaleError("the staging pool is stale: it has been released");
    return staging->Copy(destination, source, bytes, stream, absl::Now() + patience_);
  }

  // With no deadline of its own: if the teardown gives up, this thread frees the buffers later.
  absl::Status Release(bool /*forced*/) override {
    COHORT_RETURN_IF_ERROR(pool()->Drain(absl::InfiniteFuture()));
    const std::lock_guard lock(mutex_);
    pool_.reset();
    return absl::OkStatus();
  }

  void Describe(Report::Item& item) const override {
    if (const auto staging = pool()) item.bytes = staging->bytes();
  }

 private:
  std::shared_ptr<gpu::StagingPool> pool() const {
    const std::lock_guard lock(mutex_);
    return pool_;
  }

  const absl::Duration patience_;
  mutable std::mutex mutex_;
  std::shared_ptr<gpu::StagingPool> pool_;
};

class LinkStream : public Resource {
 public:
  LinkStream(const Link& link, gpu::Stream stream)
      : Resource(Stage::kMemory, "stream", link.name(), link.site()),
        handle(stream.get()),
        stream_(std::move(stream)) {}

  absl::Status Release(bool /*forced*/) override {
    const std::shared_ptr<const gpu::Device> device = std::move(stream_.get_deleter().device);
    return COHORT_CU(device->driver(), cuStreamDestroy, stream_.release());
  }

  const Stream handle;

 private:
  gpu::Stream stream_;
};

absl::Status NeedsNccl(std::string_view what) {
  return absl::FailedPreconditionError(absl::StrCat(
      what, " needs the NCCL backend; create the registry with it, and use no CPU group"));
}

}  // namespace

absl::StatusOr<Resources> AllocateSymmetric(Core& core, const std::shared_ptr<GroupState>& group,
                                            size_t bytes, const Site& site) {
  Session session(core, "AllocateSymmetric");
  COHORT_RETURN_IF_ERROR(session.refusal());
  COHORT_RETURN_IF_ERROR(group->Usable());
  if (group->link->spec.backend != Backend::kNccl) return NeedsNccl("symmetric memory");
  const Members& members = group->members();
  const std::shared_ptr<Meeting> meeting = session.Meet(members);
  Ballot ballot = session.NewBallot();
  ballot.Require("the group", group->name());
  ballot.Require("the size in bytes", absl::StrCat(bytes));
  COHORT_RETURN_IF_ERROR(session.Vote(meeting, std::move(ballot)).status());

  // One multicast object spans one NVLink domain.
  bool multicast =
      core.info.nvls.ok() && members.size() > 1 && LocalMembers(core, members) == members.size();
  if (multicast) {
    COHORT_ASSIGN_OR_RETURN(
        const std::set<std::string> denied,
        ReserveSlots(session, meeting, {{"symmetric memory of " + group->name(), members, 1}},
                     /*keep_free=*/0, /*may_deny=*/true));
    multicast = denied.empty();
  }
  const auto memory = std::make_shared<Symmetric>(core, group->name(), site.text);
  COHORT_RETURN_IF_ERROR(core.ledger.Enrol(memory, {group}));
  if (multicast) {
    core.ledger.Charge(*memory, std::make_shared<SlotCharge>(SlotCharge{1, members.size()}));
  }
  MeetingPeers peers(session, meeting);
  const absl::Status status = memory->Allocate(peers, bytes, multicast);
  Resources parts = {memory};
  if (status.ok()) return parts;
  TearDown(session, {.claimed = core.ledger.Claim(AnyOf(parts)), .forced = status});
  return multicast && absl::IsResourceExhausted(status) ? WithSlotHolders(core, status) : status;
}

absl::StatusOr<Resources> NewStaging(Core& core, size_t capacity, const Site& site) {
  Session session(core, "NewStaging");
  COHORT_RETURN_IF_ERROR(session.refusal());
  if (core.gpu == nullptr) return NeedsNccl("a staging pool");
  if (capacity == 0) return absl::InvalidArgumentError("a staging pool of 0 bytes; give it room");
  const auto staging = std::make_shared<StagingEntry>(core, capacity, site.text);
  COHORT_RETURN_IF_ERROR(core.ledger.Enrol(staging));
  return Resources{staging};
}

absl::StatusOr<Stream> StreamOf(const GroupState& group) {
  Link& link = *group.link;
  if (link.spec.backend != Backend::kNccl) return NeedsNccl("a stream");
  if (ProcessIsExiting()) return TooLateForCuda();
  const std::lock_guard lock(link.stream_mutex);
  const std::shared_ptr<Core> core = group.core.lock();
  const std::shared_ptr<const gpu::Device> device = link.device();
  COHORT_RETURN_IF_ERROR(group.Usable());
  if (link.stream != nullptr) return link.stream;
  if (core == nullptr || device == nullptr)
    return StaleError("the group is being released; find it again later");
  COHORT_ASSIGN_OR_RETURN(gpu::Stream stream,
                          gpu::MakeStream(device, link.spec.options.high_priority_stream));
  const auto entry = std::make_shared<LinkStream>(link, std::move(stream));
  COHORT_RETURN_IF_ERROR(core->ledger.Enrol(entry, {group.link}));
  return link.stream = entry->handle;
}

Resources MemoryAt(const Core& core, const void* address) {
  for (const auto& memory : Only<Symmetric>(core.ledger.Live())) {
    if (gpu::Address(address) - gpu::Address(memory->view().local) < memory->view().bytes) {
      return {memory};
    }
  }
  return {};
}

}  // namespace internal

namespace {

template <typename Entry>
absl::StatusOr<const Entry*> EntryOf(const Attachment& handle) {
  const Handles::AttachmentState* state = Handles::StateOf(handle);
  const auto* entry = state ? dynamic_cast<const Entry*>(state->parts[0].get()) : nullptr;
  if (entry == nullptr) return internal::StaleError("the handle is empty; get one from a registry");
  COHORT_RETURN_IF_ERROR(entry->Usable());
  return entry;
}

}  // namespace

bool Attachment::stale() const {
  return state_ == nullptr || std::ranges::all_of(state_->parts, [](const auto& part) {
           // A background teardown returns before it has freed memory.
           return part->stage() == internal::Resource::Stage::kMemory
                      ? !part->Usable().ok()
                      : part->phase() == internal::Resource::Phase::kGone;
         });
}

absl::StatusOr<SymmetricBuffer::View> SymmetricBuffer::view() const {
  COHORT_ASSIGN_OR_RETURN(const auto* memory, EntryOf<internal::Symmetric>(*this));
  return memory->view();
}

absl::Status Staging::Copy(void* destination, const void* source, size_t bytes,
                           Stream stream) const {
  COHORT_ASSIGN_OR_RETURN(const auto* staging, EntryOf<internal::StagingEntry>(*this));
  return staging->Copy(destination, source, bytes, stream);
}

}  // namespace cohort
