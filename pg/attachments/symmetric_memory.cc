#include "base/wire.h"
#include "nvls/slot_holder.h"
#include "nvls/symmetric.h"
#include "pg/attachments/attachments.h"

namespace cohort {
namespace internal {
namespace {

// A rendezvous, as symmetric memory sees it.
class RendezvousPeers : public nvls::Peers {
 public:
  // `rank` is this rank's within the group.
  RendezvousPeers(Call& call, RendezvousPtr rendezvous, int rank, uint32_t mark)
      : call_(call), rendezvous_(std::move(rendezvous)), rank_(rank), mark_(mark) {}

  int rank() const override { return rank_; }
  int size() const override { return rendezvous_->members().size(); }
  Instant deadline() const override { return call_.deadline().work(); }

  absl::Status Run(Task step) override {
    return call_.Run("allocating symmetric memory", [mark = mark_, step = std::move(step)] {
      const witness::ThreadMark marked(mark);
      return step();
    });
  }

  absl::StatusOr<std::vector<std::string>> Exchange(absl::StatusOr<std::string> mine) override {
    const absl::StatusOr<std::vector<std::string>> all =
        mine.ok() ? call_.Gather(*rendezvous_, {{"values", rendezvous_->members(),
                                                 Writer().Int(rank()).Text(*mine).Take()}})
                  : mine.status();
    COHORT_RETURN_IF_ERROR(call_.Vote({rendezvous_}, all.status()));
    std::vector<std::string> values(size());
    for (Reader reader(all->front()); reader.more();) {
      const size_t place = reader.Int() % values.size();
      values[place] = reader.Text();
    }
    return values;
  }

 private:
  Call& call_;
  const RendezvousPtr rendezvous_;
  const int rank_;
  const uint32_t mark_;
};

class SymmetricEntry : public Resource, public nvls::SlotHolder {
 public:
  SymmetricEntry(const GroupState& group, const Site& site,
                 std::shared_ptr<CollectiveBackend> backend)
      : Resource({.stage = ReleasePolicy::kMemory, .drains_device = true}, "symmetric-memory",
                 group.name(), site.text),
        SlotHolder(backend->NewAccount(), group.members().size()),
        memory_(std::make_unique<nvls::SymmetricMemory>(backend->device())),
        backend_(std::move(backend)) {}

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
    if (forced && bytes_ > 0) backend_->Quiesce().IgnoreError();
    absl::Status status = memory_->Release();
    memory_.reset();
    backend_.reset();
    return status;
  }

  void Describe(Report::Item& item) const override { item.bytes = bytes_; }
  nvls::SlotHolder* slot_holder() override { return this; }

 private:
  std::unique_ptr<nvls::SymmetricMemory> memory_;
  std::shared_ptr<CollectiveBackend> backend_;
  SymmetricBuffer::View view_ = {};
  std::atomic<size_t> bytes_ = 0;
};

}  // namespace

absl::StatusOr<Resources> AllocateSymmetric(Call& call, MulticastBudget& budget, Releaser& releaser,
                                            const std::shared_ptr<GroupState>& group, size_t bytes,
                                            const Site& site) {
  COHORT_RETURN_IF_ERROR(group->Usable());
  if (!group->shared->on_gpu()) return NeedsNccl("symmetric memory");
  const Members& members = group->members();
  const RendezvousPtr rendezvous = call.Meet(members);
  Ballot ballot = call.NewBallot();
  ballot.Require("the group", group->name());
  ballot.Require("the size in bytes", absl::StrCat(bytes));
  COHORT_RETURN_IF_ERROR(call.Vote(rendezvous, std::move(ballot)).status());

  // One multicast object spans one NVLink domain.
  bool multicast =
      budget.usable() && members.size() > 1 && budget.LocalMembers(members) == members.size();
  if (multicast) {
    COHORT_ASSIGN_OR_RETURN(
        const MulticastBudget::Verdict verdict,
        budget.Reserve(call, rendezvous, {{"symmetric memory of " + group->name(), members, 1}},
                       /*keep_free=*/0, /*may_deny=*/true));
    multicast = verdict.denied.empty();
  }
  const auto memory = std::make_shared<SymmetricEntry>(*group, site, group->shared->backend());
  COHORT_RETURN_IF_ERROR(call.ledger().Enrol(memory, {group}));
  if (multicast) call.ledger().Lease(*memory, {1, members.size()});
  RendezvousPeers peers(call, rendezvous, group->shared->spec().rank, memory->mark());
  const absl::Status status = memory->Allocate(peers, bytes, multicast);
  if (status.ok()) return Resources{memory};
  releaser.RollBack(call, {memory}, status);
  return multicast && absl::IsResourceExhausted(status) ? budget.WithHolders(status) : status;
}

Resources SymmetricMemoryAt(const Ledger& ledger, const void* address) {
  for (const auto& memory : ledger.Live<SymmetricEntry>()) {
    if (gpu::Address(address) - gpu::Address(memory->view().local) < memory->view().bytes) {
      return {memory};
    }
  }
  return {};
}

}  // namespace internal

absl::StatusOr<SymmetricBuffer::View> SymmetricBuffer::view() const {
  COHORT_ASSIGN_OR_RETURN(const auto* memory, internal::PartOf<internal::SymmetricEntry>(*this));
  return memory->view();
}

}  // namespace cohort
