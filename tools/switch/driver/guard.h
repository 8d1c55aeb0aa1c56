#pragma once

#include <cuda.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace cohort::tools::nvswitch {

// A kernel that is about to be launched, or put into a graph.
struct Launch {
  void* kernel = nullptr;  // A CUfunction or a CUkernel.
  void** parameters = nullptr;
  void** extra = nullptr;
  bool parameters_known = true;
};

// Keeps kernels that might use multicast instructions from the GPU, which has no multicast.
// docs/switch.md gives the rules. Thread-safe.
class Guard {
 public:
  enum Verdict { kRun, kSkip, kRefuse };

  // Who can have the address of a multicast mapping.
  enum User {
    kNccl,     // NCCL alone.
    kWindows,  // NCCL, which gives it to kernels that use its device API.
    kProgram,
  };

  void Mapped(CUdeviceptr address, size_t size, User user);
  void Unmapped(CUdeviceptr address);

  // For when the process adds a device to a multicast object.
  void Joined();
  // For whenever a communicator may be in the making, which keeps the settings that it finds then.
  void CheckSteering();

  // Both say why when they refuse.
  Verdict Judge(const Launch& launch);
  Verdict JudgeGraph();

 private:
  struct Mapping {
    size_t size;
    User user;
  };

  // Each gives the reason to refuse, or nothing. The lock is held.
  std::string NcclProblem(const std::string& name) const;
  std::string ProgramProblem(const std::string& name, const Launch& launch) const;
  bool Maps(User user) const;
  bool PointsIntoWindows(const void* bytes, size_t size) const;

  std::atomic<bool> ran_other_kernels_ = false;  // Than NCCL's.
  std::atomic<bool> has_multicast_ = false;      // Or ever had.
  std::mutex mutex_;                             // Guards the rest.
  std::map<CUdeviceptr, Mapping> mappings_;
  std::string steering_problem_;  // The first that was seen.
};

}  // namespace cohort::tools::nvswitch
