#include "tools/switch/driver/guard.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "tools/switch/driver/hook.h"
#include "tools/switch/steering.h"

namespace cohort::tools::nvswitch {
namespace {

using Bytes = std::span<const char>;

constexpr char kOwnMapping[] =
    "the program has mapped a multicast object itself, so any of its kernels might use it; unmap "
    "it first, or go without multicast";

// Empty if the driver does not know it.
std::string NameOf(void* kernel) {
  const char* name = nullptr;
  const bool known = COHORT_REAL(cuFuncGetName, &name, kernel) == CUDA_SUCCESS ||
                     COHORT_REAL(cuKernelGetName, &name, kernel) == CUDA_SUCCESS;
  return known && name != nullptr ? name : "";
}

bool Contains(const std::string& name, const char* part) { return name.find(part) != name.npos; }

// Nothing if they cannot be read.
std::optional<std::vector<Bytes>> ParametersOf(const Launch& launch) {
  if (!launch.parameters_known) return std::nullopt;
  std::vector<Bytes> all;
  const char* buffer = nullptr;
  size_t size = 0;
  for (void** option = launch.extra; option && *option != CU_LAUNCH_PARAM_END; option += 2) {
    if (*option == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<char*>(option[1]);
    if (*option == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<size_t*>(option[1]);
  }
  if (buffer != nullptr) all.emplace_back(buffer, size);
  if (launch.parameters == nullptr) return all;

  const char* name = nullptr;
  const bool is_function = COHORT_REAL(cuFuncGetName, &name, launch.kernel) == CUDA_SUCCESS;
  for (size_t index = 0;; ++index) {
    size_t offset = 0;
    const CUresult result =
        is_function ? COHORT_REAL(cuFuncGetParamInfo, launch.kernel, index, &offset, &size)
                    : COHORT_REAL(cuKernelGetParamInfo, launch.kernel, index, &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE) return all;  // Past the last.
    if (result != CUDA_SUCCESS) return std::nullopt;
    all.emplace_back(static_cast<char*>(launch.parameters[index]), size);
  }
}

Guard::Verdict Conclude(const std::string& what, const std::string& problem) {
  if (problem.empty()) return Guard::kRun;
  Refuse("refused to launch " + what + ": " + problem);
  return Guard::kRefuse;
}

}  // namespace

void Guard::Mapped(CUdeviceptr address, size_t size, User user) {
  const std::lock_guard lock(mutex_);
  has_multicast_ = true;
  mappings_[address] = {size, user};
}

void Guard::Unmapped(CUdeviceptr address) {
  const std::lock_guard lock(mutex_);
  mappings_.erase(address);
}

void Guard::Joined() {
  has_multicast_ = true;
  CheckSteering();
}

void Guard::CheckSteering() {
  const std::lock_guard lock(mutex_);
  if (steering_problem_.empty()) steering_problem_ = SteeringProblem();
}

Guard::Verdict Guard::Judge(const Launch& launch) {
  const Kernels kernels = NodePool().settings().kernels;
  const std::string name = NameOf(launch.kernel);
  const bool of_nccl = Contains(name, "ncclDevKernel") || Contains(name, "ncclSym");
  if (of_nccl && kernels == Kernels::kSkip) {
    NodePool().NoteSkippedKernel();
    return kSkip;
  }
  std::unique_lock lock(mutex_);
  const std::string problem = of_nccl ? NcclProblem(name) : ProgramProblem(name, launch);
  if (!of_nccl && problem.empty()) ran_other_kernels_ = true;
  lock.unlock();
  return Conclude(name.empty() ? "a kernel" : name.substr(0, 200), problem);
}

Guard::Verdict Guard::JudgeGraph() {
  std::unique_lock lock(mutex_);
  const bool suspect = ran_other_kernels_ && Maps(kProgram);
  lock.unlock();
  return Conclude("a graph", suspect ? kOwnMapping : "");
}

std::string Guard::NcclProblem(const std::string& name) const {
  if (NodePool().settings().kernels == Kernels::kRefuse) {
    return "under --dry NCCL may have chosen NVLS; end the group with ncclGroupSimulateEnd, or use "
           "--skip_kernels";
  }
  if (Contains(name, "ncclSym")) {
    return "NCCL's kernels for windows may use multicast; leave NCCL_SYM_KERNEL as the switch sets "
           "it";
  }
  if (!has_multicast_) return "";
  const std::string problem = steering_problem_.empty() ? SteeringProblem() : steering_problem_;
  return problem.empty() ? "" : "NCCL may have chosen NVLS, since " + problem;
}

std::string Guard::ProgramProblem(const std::string& name, const Launch& launch) const {
  if (!has_multicast_) return "";
  if (name.empty()) return "the driver does not know its name";
  if (Contains(name, "multimem")) return "its name says that it uses multicast";
  if (Maps(kProgram)) return kOwnMapping;
  if (!Maps(kWindows)) return "";
  const std::optional<std::vector<Bytes>> parameters = ParametersOf(launch);
  if (!parameters) return "its parameters cannot be checked for multicast addresses";
  const bool points = std::ranges::any_of(
      *parameters, [&](Bytes bytes) { return PointsIntoWindows(bytes.data(), bytes.size()); });
  return points ? "it is given the multicast address of NCCL's windows" : "";
}

bool Guard::Maps(User user) const {
  return std::ranges::any_of(mappings_, [&](const auto& each) { return each.second.user == user; });
}

bool Guard::PointsIntoWindows(const void* bytes, size_t size) const {
  for (size_t at = 0; at + sizeof(CUdeviceptr) <= size; at += sizeof(CUdeviceptr)) {
    CUdeviceptr word = 0;
    std::memcpy(&word, static_cast<const char*>(bytes) + at, sizeof(word));
    const auto after = mappings_.upper_bound(word);
    if (after == mappings_.begin()) continue;
    const auto& [start, mapping] = *std::prev(after);
    if (mapping.user == kWindows && word - start < mapping.size) return true;
  }
  return false;
}

}  // namespace cohort::tools::nvswitch
