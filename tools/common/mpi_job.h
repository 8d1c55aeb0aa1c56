#pragma once

#include <memory>
#include <vector>

#include "tools/common/job.h"

namespace cohort::tools {

// A job on MPI, from MPI_Init_thread to MPI_Finalize. Both calls have a Fuse.
class MpiJob : public Job {
 public:
  // Asks for MPI_THREAD_MULTIPLE, and makes MPI_COMM_WORLD return its errors. Refuses a process
  // that a launcher started with others which MPI cannot see.
  static absl::StatusOr<std::unique_ptr<MpiJob>> Start(bool share_gpu, absl::Duration deadline);

  ~MpiJob() override;

  Mailbox& NewMailbox(int tag) override;
  absl::StatusOr<std::unique_ptr<Bootstrap>> NewBootstrap() const override;
  std::map<std::string, std::string> Describe() const override;
  std::optional<int64_t> LiveMpiCommunicators() const override;
  absl::Status LeakMpiCommunicator() const override;

 private:
  MpiJob(bool share_gpu, absl::Duration deadline);

  void Abandon(int status, bool end_all) override;

  const absl::Duration deadline_;
  bool initialized_ = false;
  std::vector<std::unique_ptr<Mailbox>> mailboxes_;
};

}  // namespace cohort::tools
