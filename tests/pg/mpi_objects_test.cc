#include <bit>
#include <map>
#include <mutex>

#include "absl/base/no_destructor.h"
#include "tests/pg/fixture.h"
#include "tests/pg/mpi_objects.h"

namespace cohort::test {
namespace {

// Those made since the last Forget, and not yet freed.
class MpiObjects {
 public:
  static MpiObjects& Get() {
    static absl::NoDestructor<MpiObjects> objects;
    return *objects;
  }

  template <typename Handle>
  int Made(int result, const Handle* handle) {
    const std::lock_guard lock(mutex_);
    if (result == MPI_SUCCESS) ++references_[Key(*handle)];
    return result;
  }
  template <typename Handle>
  void Freed(Handle handle) {
    const std::lock_guard lock(mutex_);
    const auto found = references_.find(Key(handle));
    if (found != references_.end() && --found->second == 0) references_.erase(found);
  }
  void Forget() {
    const std::lock_guard lock(mutex_);
    references_.clear();
  }
  int count() {
    const std::lock_guard lock(mutex_);
    return static_cast<int>(references_.size());
  }

 private:
  // A handle is a pointer in some MPIs and an integer in others.
  template <typename Handle>
  static uintptr_t Key(Handle handle) {
    return std::bit_cast<std::conditional_t<std::is_pointer_v<Handle>, uintptr_t, unsigned>>(
        handle);
  }

  std::mutex mutex_;
  std::map<uintptr_t, int> references_;
};

using Anywhere = RegistryTest;

TEST_F(Anywhere, GivesBackEveryMpiObject) {
  START(2);
  MpiObjects& objects = MpiObjects::Get();
  objects.Forget();
  for (const bool abort : {false, true}) {
    Restart({});
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    EXPECT_TRUE(AllSum());
    EXPECT_GT(objects.count(), 0);
    Meet();
    EXPECT_TRUE((abort ? registry_->Abort() : registry_->Destroy()).clean());
  }
  registry_.reset();
  // What waits for a slower peer is freed during a later registry's calls.
  for (int i = 0; i < 10 && SumOverRanks(objects.count()) != 0; ++i) NewRegistry();
  EXPECT_EQ(objects.count(), 0);
}

}  // namespace

int LiveMpiObjects() { return MpiObjects::Get().count(); }
void ForgetMpiObjects() { MpiObjects::Get().Forget(); }

extern "C" {

int MPI_Issend(const void* bytes, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
               MPI_Request* request) {
  if (mpi_send_to_delay > 0 && mpi_send_to_delay.fetch_sub(1) == 1) {
    absl::SleepFor(absl::Milliseconds(500));
  }
  return PMPI_Issend(bytes, count, type, to, tag, comm, request);
}

int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* made, MPI_Request* request) {
  return MpiObjects::Get().Made(PMPI_Comm_idup(comm, made, request), made);
}

int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm* made) {
  ++mpi_creations_running;
  if (const int chosen = mpi_creation_tag; chosen != 0) tag = chosen;
  while (mpi_creations_frozen) absl::SleepFor(absl::Milliseconds(1));
  const int result = PMPI_Comm_create_group(comm, group, tag, made);
  --mpi_creations_running;
  return MpiObjects::Get().Made(result, made);
}

int MPI_Comm_group(MPI_Comm comm, MPI_Group* made) {
  return MpiObjects::Get().Made(PMPI_Comm_group(comm, made), made);
}

int MPI_Group_incl(MPI_Group group, int count, const int ranks[], MPI_Group* made) {
  return MpiObjects::Get().Made(PMPI_Group_incl(group, count, ranks, made), made);
}

int MPI_Comm_free(MPI_Comm* comm) {
  MpiObjects::Get().Freed(*comm);
  return PMPI_Comm_free(comm);
}

int MPI_Group_free(MPI_Group* group) {
  MpiObjects::Get().Freed(*group);
  return PMPI_Group_free(group);
}

}  // extern "C"
}  // namespace cohort::test
