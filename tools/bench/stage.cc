#include "tools/bench/stage.h"

#include "absl/strings/str_cat.h"

namespace cohort::tools {

std::string SizeText(size_t bytes) {
  return bytes >= kMib   ? absl::StrCat(bytes / kMib, " MiB")
         : bytes >= 1024 ? absl::StrCat(bytes / 1024, " KiB")
                         : absl::StrCat(bytes, " B");
}

absl::Status Track::Start(const Rig& rig, size_t bytes) {
  COHORT_ASSIGN_OR_RETURN(stream, gpu::MakeStream(rig.device));
  COHORT_ASSIGN_OR_RETURN(memory, gpu::MakeDeviceMemory(rig.device, bytes));
  COHORT_RETURN_IF_ERROR(COHORT_CU(rig.device->driver(), cuMemsetD8Async,
                                   gpu::Address(memory.get()), 0, bytes, stream.get()));
  return rig.Synchronize(stream.get());
}

void OnStage(const Rig& rig, Section& section, const std::string& name,
             const std::function<absl::Status(const std::shared_ptr<Stage>&)>& body) {
  const auto stage = std::make_shared<Stage>();
  absl::Status status = body(stage);
  if (status.ok()) {
    status = rig.Run([stage] {
      stage->registry = nullptr;
      stage->tracks = {};
      return absl::OkStatus();
    });
  }
  if (status.ok()) return;
  section.failed.emplace_back(name, status);
  SetAside(stage);
}

}  // namespace cohort::tools
