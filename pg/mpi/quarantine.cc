#include "pg/mpi/quarantine.h"

#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "absl/base/no_destructor.h"

namespace cohort::internal {
namespace {

constexpr int kGoodbyeTag = 8;

struct Kept {
  std::mutex mutex;
  std::list<std::function<bool()>> waiting;
  std::map<MPI_Comm, std::unique_ptr<Duplication>> duplications;
  std::vector<std::shared_ptr<void>> memory;
};

Kept& kept() {
  static absl::NoDestructor<Kept> instance;
  return *instance;
}

}  // namespace

void Quarantine(std::function<bool()> try_free) {
  if (try_free()) return;
  const std::lock_guard lock(kept().mutex);
  kept().waiting.push_back(std::move(try_free));
}

void SweepQuarantine() {
  const std::lock_guard lock(kept().mutex);
  kept().waiting.remove_if([](const auto& try_free) { return try_free(); });
}

void FreeWhenAllHaveLeft(MPI_Comm comm) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  std::vector<MPI_Request> requests(2 * size, MPI_REQUEST_NULL);
  for (int peer = 0; peer < size; ++peer) {
    MPI_Irecv(nullptr, 0, MPI_BYTE, peer, kGoodbyeTag, comm, &requests[2 * peer]);
    MPI_Isend(nullptr, 0, MPI_BYTE, peer, kGoodbyeTag, comm, &requests[2 * peer + 1]);
  }
  Quarantine([comm, requests]() mutable {
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0) MPI_Comm_free(&comm);
    return done != 0;
  });
}

void KeepDuplication(MPI_Comm source, std::unique_ptr<Duplication> duplication) {
  const std::lock_guard lock(kept().mutex);
  kept().duplications[source] = std::move(duplication);
}

std::unique_ptr<Duplication> TakeDuplication(MPI_Comm source) {
  const std::lock_guard lock(kept().mutex);
  auto entry = kept().duplications.extract(source);
  return entry ? std::move(entry.mapped()) : nullptr;
}

void KeepForMpi(std::shared_ptr<void> memory) {
  const std::lock_guard lock(kept().mutex);
  kept().memory.push_back(std::move(memory));
}

}  // namespace cohort::internal
