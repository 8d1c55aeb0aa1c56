// Watches MPI's communicators and groups through its profiling interface. A leak checker cannot:
// MPI keeps a table of them.
#pragma once

#include <atomic>

namespace cohort::test {

// Those made since the last ForgetMpiObjects, and not yet freed.
int LiveMpiObjects();
void ForgetMpiObjects();

// The threads inside MPI_Comm_create_group.
inline std::atomic<int> mpi_creations_running = 0;
// While it is set, they stop at the entry. To its peers, the rank was lost at that moment.
inline std::atomic<bool> mpi_creations_frozen = false;
// Unless it is 0, the tag that they use in place of their own.
inline std::atomic<int> mpi_creation_tag = 0;
// Which of the bootstrap's next messages, from 1, leaves half a second late.
inline std::atomic<int> mpi_send_to_delay = 0;

}  // namespace cohort::test
