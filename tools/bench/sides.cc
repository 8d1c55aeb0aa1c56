// The sides that run in this process: Cohort and raw NCCL.

#include "tools/bench/sides.h"

#include <mpi.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "topology/plan.h"

namespace cohort::tools {
namespace {

// More than the groups that any layout gives a rank.
constexpr size_t kMostGroups = 256;

// Of a rank's plan, what has several members.
struct Needs {
  std::vector<Members> communicators;
  std::vector<int> groups;  // Indexes into `communicators`.
};

Needs NeedsOf(const Rig& rig, Sharing sharing) {
  const internal::Plan plan = internal::MakePlan(rig.layout, rig.rank, sharing);
  Needs needs;
  std::vector<int> index;
  for (const internal::PlannedCommunicator& communicator : plan.communicators) {
    const bool several = communicator.members.size() > 1;
    index.push_back(several ? static_cast<int>(needs.communicators.size()) : -1);
    if (several) needs.communicators.push_back(communicator.members);
  }
  for (const internal::PlannedGroup& group : plan.groups) {
    if (index[group.communicator] >= 0) needs.groups.push_back(index[group.communicator]);
  }
  return needs;
}

std::string Counts(const Needs& needs) {
  return absl::StrCat("groups ", needs.groups.size(), ", communicators ",
                      needs.communicators.size());
}

class RawSide : public Side {
 public:
  RawSide(const Rig& rig, RawWay way)
      : rig_(rig),
        nccl_(*rig.nccl),
        way_(way),
        needs_(way == RawWay::kSingle    ? Needs{{Members::Range(0, rig.size)}, {0}}
               : way == RawWay::kGrouped ? NeedsOf(rig, Sharing::kLanes)
                                         : NeedsOf(rig, Sharing::kNone)),
        communicators_(needs_.communicators.size()) {}

  absl::Status Start(const std::shared_ptr<Side>& self) override {
    return rig_.Run([this, self] { return workload_.Start(rig_, needs_.groups.size()); });
  }

  absl::Status Create() override {
    COHORT_ASSIGN_OR_RETURN(const std::vector<ncclUniqueId> ids, TradeIds());
    std::vector<gpu::NcclConfig> configs(ids.size());
    return ForEach(ids.size(), [&](size_t i) {
      const Members& members = needs_.communicators[i];
      return COHORT_NCCL(nccl_, ncclCommInitRankConfig, &communicators_[i], members.size(), ids[i],
                         *members.PlaceOf(rig_.rank), configs[i].get());
    });
  }

  absl::Status Use() override {
    COHORT_RETURN_IF_ERROR(workload_.Clear());
    std::vector<Members> members;
    COHORT_RETURN_IF_ERROR(ForEach(needs_.groups.size(), [&](size_t i) {
      members.push_back(needs_.communicators[needs_.groups[i]]);
      return COHORT_NCCL(nccl_, ncclAllReduce, workload_.in(), workload_.out(i), 1, ncclInt32,
                         ncclSum, communicators_[needs_.groups[i]], workload_.stream());
    }));
    return workload_.Check(members);
  }

  absl::Status Destroy() override {
    if (way_ == RawWay::kGrouped) {
      COHORT_RETURN_IF_ERROR(ForEach(communicators_.size(), [&](size_t i) {
        return COHORT_NCCL(nccl_, ncclCommFinalize, communicators_[i]);
      }));
    }
    return ForEach(communicators_.size(), [&](size_t i) {
      return COHORT_NCCL(nccl_, ncclCommDestroy, communicators_[i]);
    });
  }

  absl::Status Stop() override {
    workload_ = {};
    return absl::OkStatus();
  }

  std::string Describe() const override {
    return absl::StrCat(way_ == RawWay::kGrouped ? "raw NCCL in grouped calls; "
                                                 : "raw NCCL, one call after another; ",
                        Counts(needs_));
  }

 private:
  absl::Status ForEach(size_t count, const std::function<absl::Status(size_t)>& call) const {
    const bool grouped = way_ == RawWay::kGrouped;
    absl::Status status = grouped ? COHORT_NCCL(nccl_, ncclGroupStart) : absl::OkStatus();
    for (size_t i = 0; i < count && status.ok(); ++i) status = call(i);
    if (grouped) status.Update(COHORT_NCCL(nccl_, ncclGroupEnd));
    return status;
  }

  // Each first member sends its id to the others. All ranks list communicators in one order, in
  // which MPI delivers too.
  absl::StatusOr<std::vector<ncclUniqueId>> TradeIds() const {
    std::vector<ncclUniqueId> ids(communicators_.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      if (needs_.communicators[i][0] != rig_.rank) continue;
      COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl_, ncclGetUniqueId, &ids[i]));
    }
    const int tag = static_cast<int>(way_);
    std::vector<MPI_Request> requests;
    for (size_t i = 0; i < ids.size(); ++i) {
      const Members& members = needs_.communicators[i];
      if (members[0] != rig_.rank) {
        MPI_Irecv(&ids[i], sizeof(ids[i]), MPI_BYTE, members[0], tag, MPI_COMM_WORLD,
                  &requests.emplace_back());
        continue;
      }
      for (int place = 1; place < members.size(); ++place) {
        MPI_Isend(&ids[i], sizeof(ids[i]), MPI_BYTE, members[place], tag, MPI_COMM_WORLD,
                  &requests.emplace_back());
      }
    }
    for (int done = requests.empty(); done == 0; absl::SleepFor(absl::Microseconds(20))) {
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    }
    return ids;
  }

  const Rig& rig_;
  const gpu::Nccl& nccl_;
  const RawWay way_;
  const Needs needs_;
  Workload workload_;
  std::vector<ncclComm_t> communicators_;
};

}  // namespace

absl::Status Workload::Start(const Rig& rig, size_t groups) {
  rig_ = &rig;
  groups_ = groups;
  COHORT_ASSIGN_OR_RETURN(stream_, gpu::MakeStream(rig.device));
  COHORT_ASSIGN_OR_RETURN(memory_,
                          gpu::MakeDeviceMemory(rig.device, (groups + 2) * sizeof(int32_t)));
  const int32_t value = rig.rank + 1;
  COHORT_RETURN_IF_ERROR(COHORT_CU(rig.device->driver(), cuMemcpyAsync, gpu::Address(in()),
                                   gpu::Address(&value), sizeof(value), stream()));
  return rig.Synchronize(stream());
}

absl::Status Workload::Clear() const {
  return COHORT_CU(rig_->device->driver(), cuMemsetD8Async, gpu::Address(out(0)), 0,
                   (groups_ + 1) * sizeof(int32_t), stream());
}

absl::Status Workload::Check(const std::vector<Members>& members) const {
  std::vector<int32_t> sums(members.size() + 1);
  COHORT_RETURN_IF_ERROR(COHORT_CU(rig_->device->driver(), cuMemcpyAsync, gpu::Address(sums.data()),
                                   gpu::Address(out(0)), sums.size() * sizeof(int32_t), stream()));
  COHORT_RETURN_IF_ERROR(rig_->Synchronize(stream()));
  for (size_t i = 0; i < members.size(); ++i) {
    int32_t expected = 0;
    for (const int member : members[i].ToVector()) expected += member + 1;
    if (sums[i] == expected) continue;
    return absl::DataLossError(absl::StrCat("an all-reduce over ranks ", members[i].ToString(),
                                            " gave ", sums[i], ", not ", expected));
  }
  return absl::OkStatus();
}

absl::Status CohortSide::Start(const std::shared_ptr<Side>& self) {
  return rig_.Run([this, self]() -> absl::Status {
    COHORT_ASSIGN_OR_RETURN(registry_, rig_.NewRegistry(options_));
    return workload_.Start(rig_, kMostGroups);
  });
}

absl::Status CohortSide::Use(bool own_streams) {
  COHORT_RETURN_IF_ERROR(workload_.Clear());
  if (own_streams) COHORT_RETURN_IF_ERROR(rig_.Synchronize(workload_.stream()));
  std::vector<Stream> streams;
  std::vector<Members> members;
  for (const Group& group : registry_->groups()) {
    if (group.size() == 1) continue;
    COHORT_ASSIGN_OR_RETURN(streams.emplace_back(),
                            own_streams ? group.stream() : workload_.stream());
    COHORT_RETURN_IF_ERROR(group.AllReduce(workload_.in(), workload_.out(members.size()), 1, kInt32,
                                           kSum, streams.back()));
    members.push_back(group.members());
  }
  if (own_streams) {
    for (Stream stream : streams) COHORT_RETURN_IF_ERROR(rig_.Synchronize(stream));
  }
  return workload_.Check(members);
}

absl::Status CohortSide::Stop() {
  const absl::Status status = Destroy();
  registry_ = nullptr;
  workload_ = {};
  return status;
}

std::string CohortSide::Describe() const {
  return absl::StrCat(options_.sharing == Sharing::kAll ? "Cohort, sharing across lanes; "
                                                        : "Cohort, sharing within lanes; ",
                      options_.warm ? "split from warm parents; " : "",
                      Counts(NeedsOf(rig_, options_.sharing)));
}

absl::Status CohortSide::StatusOf(const Report& report) {
  COHORT_RETURN_IF_ERROR(report.forced);
  return report.clean() ? absl::OkStatus() : absl::InternalError(report.ToString());
}

std::shared_ptr<Side> NewRawSide(const Rig& rig, RawWay way) {
  return std::make_shared<RawSide>(rig, way);
}

}  // namespace cohort::tools
