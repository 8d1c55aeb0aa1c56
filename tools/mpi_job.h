#pragma once

#include <future>
#include <memory>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tools/cli.h"

namespace cohort::tools {

// For a call that waits for other ranks and cannot be interrupted. Unless it is destroyed within
// `limit`, which must be finite, the process says so and exits with kExitFailure.
class Fuse {
 public:
  Fuse(const char* call, absl::Duration limit);
  ~Fuse() { done_.set_value(); }

 private:
  std::promise<void> done_;
  std::jthread thread_;
};

// Starting or ending many processes is slow, however short a deadline suits the calls between.
absl::Duration TimeToStart(absl::Duration deadline);

// A tool's use of MPI, from MPI_Init_thread to MPI_Finalize. Make one, on the main thread, before
// any other thread and any NCCL call. It also works without mpirun, as a job of one rank.
//
// Both MPI calls have a Fuse.
class MpiJob {
 public:
  // Asks for MPI_THREAD_MULTIPLE, and makes MPI_COMM_WORLD return its errors. With `share_gpu`, it
  // first sets the environment so that NCCL takes each rank for a host of its own and talks over
  // loopback sockets, which is what lets ranks share a GPU. All ranks must then be on one machine.
  static absl::StatusOr<std::unique_ptr<MpiJob>> Start(bool share_gpu, absl::Duration deadline);

  // Finalizes MPI, so every registry should be gone.
  ~MpiJob();
  MpiJob(const MpiJob&) = delete;
  MpiJob& operator=(const MpiJob&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // For Options::device: the visible GPUs in turn when they are shared, else unset.
  std::optional<int> device() const;

  // Whether this process will be rank 0, for what is printed before MPI starts, such as --help.
  static bool IsFirstRank();

 private:
  MpiJob(bool share_gpu, absl::Duration deadline) : share_gpu_(share_gpu), deadline_(deadline) {}

  const bool share_gpu_;
  const absl::Duration deadline_;
  int rank_ = 0;
  int size_ = 1;
};

// Adds --share_gpu, with the same words in every tool.
void AddShareGpuFlag(CommandLine& cli, bool* target);

}  // namespace cohort::tools
