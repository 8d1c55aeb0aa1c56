#include "gpu/device.h"
#include "pg/attachments/attachments.h"

namespace cohort::internal {
namespace {

class Graph : public Resource {
 public:
  Graph(std::string name, const Site& site, const gpu::Driver& driver, CUgraph graph,
        CUgraphExec executable)
      : Resource({.stage = ReleasePolicy::kDependent, .pins_communicator = true}, "graph",
                 std::move(name), site.text),
        driver_(driver),
        graph_(graph),
        executable_(executable) {}

  bool Holds(CUgraph graph, CUgraphExec executable) const {
    return (graph != nullptr && graph == graph_) ||
           (executable != nullptr && executable == executable_);
  }

  absl::Status Release(bool /*forced*/) override {
    absl::Status status;
    if (executable_ != nullptr) status = COHORT_CU(driver_, cuGraphExecDestroy, executable_);
    if (graph_ != nullptr) status.Update(COHORT_CU(driver_, cuGraphDestroy, graph_));
    return status;
  }

 private:
  const gpu::Driver& driver_;
  CUgraph graph_;
  CUgraphExec executable_;
};

}  // namespace

absl::StatusOr<Resources> AttachGraph(Call& call, const GroupStates& groups, CUgraph graph,
                                      CUgraphExec executable, std::string name, const Site& site) {
  const std::shared_ptr<const gpu::Device> device = call.backends().primary()->device();
  if (device == nullptr) {
    return absl::FailedPreconditionError(
        "AttachGraph needs the NCCL backend; create the registry with it");
  }
  if (graph == nullptr && executable == nullptr) {
    return absl::InvalidArgumentError("AttachGraph was given no graph and no executable; pass one");
  }
  for (const auto& other : call.ledger().Live<Graph>()) {
    if (!other->Holds(graph, executable)) continue;
    return absl::AlreadyExistsError(absl::StrCat("the graph was attached before, at ",
                                                 other->site(),
                                                 "; attach it once, to all its groups"));
  }
  const auto entry =
      std::make_shared<Graph>(std::move(name), site, device->driver(), graph, executable);
  COHORT_RETURN_IF_ERROR(call.ledger().Enrol(entry, AsResources(groups)));
  return Resources{entry};
}

}  // namespace cohort::internal
