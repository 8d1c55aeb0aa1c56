#pragma once

#include <mpi.h>

#include <memory>

#include "pg/coordination/transport.h"

namespace cohort::internal {

class Line;

// Packets on a duplicate of the caller's communicator.
class MpiTransport : public Transport {
 public:
  explicit MpiTransport(MPI_Comm source) : source_(source) {}
  ~MpiTransport() override { MpiTransport::Close(Instant::Never()); }

  absl::Status Connect(Instant deadline) override;
  int rank() const override { return rank_; }
  int size() const override { return size_; }
  absl::Status Post(int to, std::string bytes) override;
  absl::StatusOr<std::optional<Packet>> Poll() override;
  void Close(Instant until) override;
  bool thread_safe() const override { return thread_safe_; }
  void InBackground(absl::FunctionRef<void()> work) override;
  absl::Status Usable() const override;

 protected:
  // The duplicate, which is not freed while this is held.
  std::shared_ptr<const MPI_Comm> comm() const;

 private:
  const MPI_Comm source_;
  std::shared_ptr<Line> line_;
  int rank_ = 0;
  int size_ = 0;
  bool thread_safe_ = false;
};

}  // namespace cohort::internal
