#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pg/bootstrap.h"
#include "tools/common/cli.h"

namespace cohort::tools {

class Mailbox;

template <typename Future>
bool EndsWithin(const Future& future, absl::Duration limit) {
  // Longer times overflow the clock's arithmetic.
  const auto wait = absl::ToChronoMilliseconds(std::min(limit, absl::Hours(24 * 365)));
  return future.wait_for(wait) == std::future_status::ready;
}

// Runs a function on a new thread. False if it has not ended within `limit`. It is
// then left running, so it must own whatever it uses.
bool RunWithin(absl::Duration limit, std::function<void()> function);

// The same for a call that must stay on this thread, waits for other ranks and cannot be
// interrupted. Unless the fuse is destroyed in time, the process says so and exits with
// kExitFailure.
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

// The ranks that a launcher has started of a tool, over MPI or over a store. Make one, on the main
// thread, before any other thread and any NCCL call. Without a launcher it has one rank. Every
// registry should be gone before it.
class Job {
 public:
  virtual ~Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  static int ExitStatus(const absl::Status& start_error);
  // Whether this process will be rank 0, for what is printed before the job starts, such as --help.
  static bool IsFirstRank();

  int rank() const { return rank_; }
  int size() const { return size_; }
  // For Options::device: the visible GPUs in turn when they are shared, else unset.
  std::optional<int> device() const;

  // It lives as long as the job. Each has a tag of its own, the same on all ranks.
  virtual Mailbox& NewMailbox(int tag) = 0;
  // Not OK if this rank's messages cannot travel, or have been held up for longer than `patience`.
  // The silence of other ranks then says nothing about them.
  virtual absl::Status CheckLink(absl::Duration /*patience*/) { return absl::OkStatus(); }
  // For a registry over all ranks.
  virtual absl::StatusOr<std::unique_ptr<Bootstrap>> NewBootstrap() const = 0;
  // What carries the job, as facts for a report.
  virtual std::map<std::string, std::string> Describe() const = 0;

  // The MPI communicators that this process has made and not freed, which are too small to show in
  // the heap. Nothing in a job without MPI, which has no host backend either.
  virtual std::optional<int64_t> LiveMpiCommunicators() const { return std::nullopt; }
  bool has_mpi() const { return LiveMpiCommunicators().has_value(); }
  // For a negative control.
  virtual absl::Status LeakMpiCommunicator() const { return Usage("this job has no MPI"); }

  // Ends the process without waiting for other ranks, as when one is lost. With `end_all`, it also
  // asks the launcher to end them, if there is a way.
  [[noreturn]] void Quit(int status, bool end_all = false);

 protected:
  // With `share_gpu`, sets the environment so that NCCL takes each rank for a host of its own and
  // talks over loopback sockets, which is what lets ranks share a GPU. All ranks must then be on
  // one machine. It comes before any thread that reads the environment.
  explicit Job(bool share_gpu);

  virtual void Abandon(int status, bool end_all) = 0;

  int rank_ = 0;
  int size_ = 1;

 private:
  const bool share_gpu_;
};

// Adds --share_gpu, with the same words in every tool.
void AddShareGpuFlag(CommandLine& cli, bool* target);

}  // namespace cohort::tools
