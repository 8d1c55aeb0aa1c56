#pragma once

#include <mpi.h>

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "pg/backend/operation.h"

namespace cohort::internal {

// One operation on its way through MPI, with all the memory that MPI sees. MPI cannot cancel it, so
// after a timeout it may write here at any later time, which the caller's buffers could not allow.
//
// MPI answers unequal counts with unwritten memory or the end of the job. So a collective begins
// with an all-reduce of fixed size that compares the members' calls, and a receive is posted only
// for a message whose size has been seen.
class Flight {
 public:
  // Copies the input, and calls no MPI.
  static absl::StatusOr<std::shared_ptr<Flight>> Load(const Operation& operation, MPI_Comm comm,
                                                      int rank, int size);

  virtual ~Flight() = default;

  // Starts what can be started, and never waits. True at the end.
  virtual absl::StatusOr<bool> Advance() = 0;
  // Whether MPI is done with all that has been started.
  absl::StatusOr<bool> Idle();
  // Advance, once the caller has given up: it starts only what other members may be waiting for.
  virtual bool WindUp() = 0;
  // At the end: writes the output, or says how the members' calls differ.
  virtual absl::Status Unload(const Operation& operation) const = 0;

 protected:
  MPI_Request* NewRequest() { return &requests_.emplace_back(MPI_REQUEST_NULL); }

 private:
  std::vector<MPI_Request> requests_;
};

}  // namespace cohort::internal
