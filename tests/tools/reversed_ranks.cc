// Preloaded, it makes an all-gather of two ranks deliver the right pieces in the wrong order.

#include <mpi.h>

#include <array>

int MPI_Iallgather(const void* in, int in_count, MPI_Datatype in_type, void* out, int count,
                   MPI_Datatype type, MPI_Comm comm, MPI_Request* request) {
  // MPI may read them until the request completes.
  static std::array<int, 2> counts;
  static std::array<int, 2> offsets;
  counts = {count, count};
  offsets = {count, 0};
  return MPI_Iallgatherv(in, in_count, in_type, out, counts.data(), offsets.data(), type, comm,
                         request);
}
