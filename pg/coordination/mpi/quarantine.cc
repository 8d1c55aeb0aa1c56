#include "pg/coordination/mpi/quarantine.h"

#include <list>
#include <map>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/time/clock.h"
#include "base/mutex.h"

namespace cohort::internal {
namespace {

constexpr absl::Duration kFinalizeWait = absl::Seconds(2);

struct Kept {
  Mutex mutex;
  std::list<std::function<bool()>> waiting ABSL_GUARDED_BY(mutex);
  std::map<MPI_Comm, std::unique_ptr<Duplication>> duplications ABSL_GUARDED_BY(mutex);
  std::vector<std::shared_ptr<void>> memory ABSL_GUARDED_BY(mutex);
};

Kept& TheKept() {
  static absl::NoDestructor<Kept> instance;
  return *instance;
}

// Open MPI's finalization crashes on a duplication that is half done, so this lets those end that
// all ranks have joined. One that a rank never joins does not get that far.
int FinishDuplications(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  const Instant until = Now() + kFinalizeWait;
  Backoff backoff;
  Kept& kept = TheKept();
  const MutexLock lock(kept.mutex);
  for (const auto& [source, duplication] : kept.duplications) {
    int done = 0;
    while (MPI_Test(&duplication->request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0 &&
           Now() < until) {
      backoff.Pause();
    }
  }
  return MPI_SUCCESS;
}

struct Background {
  Mutex mutex;
  bool stopped ABSL_GUARDED_BY(mutex) = false;
};

Background& TheBackground() {
  static absl::NoDestructor<Background> instance;
  return *instance;
}

int StopBackground(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  Background& background = TheBackground();
  const MutexLock lock(background.mutex);
  background.stopped = true;
  return MPI_SUCCESS;
}

// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
void AtFinalize(MPI_Comm_delete_attr_function* function) {
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, function, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  MPI_Comm_free_keyval(&key);
}

}  // namespace

void Quarantine(std::function<bool()> try_free) {
  if (try_free()) return;
  Kept& kept = TheKept();
  const MutexLock lock(kept.mutex);
  kept.waiting.push_back(std::move(try_free));
}

void SweepQuarantine() {
  Kept& kept = TheKept();
  const MutexLock lock(kept.mutex);
  kept.waiting.remove_if([](const auto& try_free) { return try_free(); });
}

void KeepDuplication(MPI_Comm source, std::unique_ptr<Duplication> duplication) {
  static std::once_flag once;
  std::call_once(once, AtFinalize, FinishDuplications);
  Kept& kept = TheKept();
  const MutexLock lock(kept.mutex);
  kept.duplications[source] = std::move(duplication);
}

std::unique_ptr<Duplication> TakeDuplication(MPI_Comm source) {
  Kept& kept = TheKept();
  const MutexLock lock(kept.mutex);
  auto entry = kept.duplications.extract(source);
  return entry ? std::move(entry.mapped()) : nullptr;
}

void UnlessFinalizing(absl::FunctionRef<void()> work) {
  static std::once_flag once;
  std::call_once(once, AtFinalize, StopBackground);
  Background& background = TheBackground();
  const MutexLock lock(background.mutex);
  if (!background.stopped) work();
}

void KeepForMpi(std::shared_ptr<void> memory) {
  Kept& kept = TheKept();
  const MutexLock lock(kept.mutex);
  kept.memory.push_back(std::move(memory));
}

}  // namespace cohort::internal
