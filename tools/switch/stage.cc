#include "tools/switch/stage.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "base/status.h"
#include "tools/common/command.h"
#include "tools/common/output.h"
#include "tools/switch/text.h"

namespace cohort::tools::nvswitch {
namespace {

constexpr char kTopologyFile[] = "topology.xml";
constexpr char kCuptiFile[] = "libcohort-switch-cupti.so";

// In NCCL's format: H100s with 18 links each to one NVSwitch.
std::string Topology() {
  std::string xml = "<system version=\"1\">\n<cpu numaid=\"0\">\n";
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    absl::SubstituteAndAppend(
        &xml,
        R"(<pci busid="$0" class="0x030200" vendor="0x10de" device="0x2330" )"
        R"(subsystem_vendor="0x10de" subsystem_device="0x16c1" )"
        R"(link_speed="32.0 GT/s PCIe" link_width="16"><gpu dev="$1" sm="90">)"
        R"(<nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/></gpu></pci>)"
        "\n",
        BusId(gpu), gpu);
  }
  return xml + "</cpu>\n</system>\n";
}

void Set(const char* name, const std::string& value) { setenv(name, value.c_str(), /*replace=*/1); }

}  // namespace

absl::StatusOr<std::unique_ptr<Stage>> Stage::Build(const Machine& machine,
                                                    const NodeSettings& settings,
                                                    const std::string& log) {
  // TMPDIR may be on a network, where locks work otherwise.
  std::string folder = "/dev/shm/cohort-switch.XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    return absl::ErrnoToStatus(errno, "cannot make a folder in /dev/shm");
  }
  std::unique_ptr<Stage> stage(new Stage(folder));
  for (const auto& [file, name] : {std::pair{"libcohort-switch-cuda.so", "libcuda.so.1"},
                                   {"libcohort-switch-cuda.so", "libcuda.so"},
                                   {"libcohort-switch-nvml.so", "libnvidia-ml.so.1"},
                                   {"libcohort-switch-nvml.so", "libnvidia-ml.so"},
                                   {kCuptiFile, kCuptiFile}}) {
    COHORT_ASSIGN_OR_RETURN(const std::string path, FindBesideTool(file));
    COHORT_RETURN_IF_ERROR(stage->Link(path, name));
  }
  COHORT_RETURN_IF_ERROR(stage->Link(machine.driver, kRealDriver));
  COHORT_RETURN_IF_ERROR(stage->Link(machine.nvml, kRealNvml));
  if (!log.empty()) {
    COHORT_RETURN_IF_ERROR(WriteReport(log, ""));
    COHORT_RETURN_IF_ERROR(stage->Link(
        IsStandardOutput(log) ? "/dev/stdout" : std::filesystem::absolute(log), kLogFile));
  }
  COHORT_RETURN_IF_ERROR(WriteReport(stage->folder_ / kTopologyFile, Topology()));
  stage->pool_ = Pool::Create(stage->folder_ / kPoolFile, settings);
  if (stage->pool_ == nullptr) return absl::ErrnoToStatus(errno, "cannot make a file in /dev/shm");
  return stage;
}

Stage::~Stage() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

absl::Status Stage::Link(const std::string& target, const char* name) const {
  if (symlink(target.c_str(), (folder_ / name).c_str()) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot make a link in /dev/shm");
}

void Stage::Enter(const Machine& machine) const {
  const std::string path = Variable("LD_LIBRARY_PATH");
  Set("LD_LIBRARY_PATH", absl::StrCat(folder_.string(), path.empty() ? "" : ":", path));
  Set("CUDA_VISIBLE_DEVICES", machine.visible);
  Set("NCCL_TOPO_FILE", folder_ / kTopologyFile);
  if (const std::string cupti = Variable("COHORT_CUPTI"); cupti != "none") {
    Set(kCuptiVariable, cupti);
    Set("COHORT_CUPTI", folder_ / kCuptiFile);
  }
  // The node has no network and no NVLink beyond itself.
  for (const auto& [name, value] : {std::pair{"NCCL_SOCKET_IFNAME", "lo"},
                                    {"NCCL_IB_DISABLE", "1"},
                                    {"NCCL_NET_PLUGIN", "none"},
                                    {"NCCL_MNNVL_ENABLE", "0"}}) {
    setenv(name, value, /*replace=*/0);
  }
  // Each handle of a multicast object takes a descriptor here.
  if (rlimit files = {}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

}  // namespace cohort::tools::nvswitch
