#include "pg/mpi/quarantine.h"

#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/time/clock.h"
#include "pg/core/job.h"

namespace cohort::internal {
namespace {

constexpr int kGoodbyeTag = 8;
constexpr absl::Duration kFinalizeWait = absl::Seconds(2);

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

// Open MPI's finalization crashes on a duplication that is half done, so this lets those end that
// all ranks have joined. One that a rank never joins does not get that far.
int FinishDuplications(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  const absl::Time until = absl::Now() + kFinalizeWait;
  Backoff backoff;
  const std::lock_guard lock(kept().mutex);
  for (const auto& [source, duplication] : kept().duplications) {
    int done = 0;
    while (MPI_Test(&duplication->request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0 &&
           absl::Now() < until) {
      backoff.Pause();
    }
  }
  return MPI_SUCCESS;
}

// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
void FinishDuplicationsAtFinalize() {
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, FinishDuplications, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  MPI_Comm_free_keyval(&key);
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
  static std::once_flag once;
  std::call_once(once, FinishDuplicationsAtFinalize);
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
