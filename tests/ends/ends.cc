// A job that ends awkwardly, for ends_test.py.
//
//   ends ENDING local|static|global
//
// The second argument says where the registry lives.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <stdexcept>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "pg/mpi.h"
#include "tests/ends/sum.h"
#include "tests/sim/control.h"

namespace cohort::test {
namespace {

std::unique_ptr<Registry> global_registry;
std::shared_future<Report> background;
Staging staging;
const gpu::Driver* late_driver = nullptr;

void Say(const std::string& line) { std::cout << line + "\n" << std::flush; }

void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  _exit(1);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// On one short line, so that mpirun does not mix it with another rank's.
void SayReport(const Report& report) {
  Say(absl::StrCat("report|", report.clean(), "|", report.Count("communicator", Report::kReleased),
                   "|", report.Count("communicator", Report::kAborted), "|",
                   absl::ToDoubleSeconds(report.elapsed), "|", report.forced.message()));
}

void Begin(std::unique_ptr<Registry>& registry, absl::Duration deadline) {
  registry = Must(Registry::Create(MpiBootstrap(MPI_COMM_WORLD), {.deadline = deadline}));
  Must(registry->Initialize({.tp = 2}));
  Must(CheckSum(*registry, Must(registry->Find(kTensor))));
  Say(absl::StrCat("running on ", BackendName(registry->info().backend)));
}

// True in the child.
bool Fork(const Registry& registry) {
  const pid_t child = fork();
  if (child == 0) return true;
  int status = -1;
  waitpid(child, &status, 0);
  Say(absl::StrCat("child ended with ", status));
  Must(CheckSum(registry, Must(registry.Find(kTensor))));
  return false;
}

void ThrowOnOneRank(std::unique_ptr<Registry> owned) {
  try {
    const std::unique_ptr<Registry> registry = std::move(owned);
    MPI_Barrier(MPI_COMM_WORLD);
    if (registry->info().rank == 1) throw std::runtime_error("out of data");
    SayReport(registry->Destroy());
  } catch (const std::runtime_error& error) {
    Say(absl::StrCat("caught ", error.what()));
  }
}

// Destroy would wait for the peer, and an abort for the graph.
[[noreturn]] void LosePeerUnderGraph(Registry& registry) {
  const Group tp = Must(registry.Find(kTensor));
  const auto device = Must(gpu::Device::Open(registry.info().device));
  const gpu::DeviceMemory word = Must(gpu::MakeDeviceMemory(device, 8));
  const Stream stream = Must(tp.stream());
  const gpu::ScopedContext current(*device);
  const gpu::Driver& driver = device->driver();
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  Must(COHORT_CU(driver, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  Must(tp.AllReduce(word.get(), word.get(), 1, kInt64, kSum, stream));
  Must(COHORT_CU(driver, cuStreamEndCapture, stream, &graph));
  Must(COHORT_CU(driver, cuGraphInstantiateWithFlags, &executable, graph, 0));
  Must(registry.AttachGraph({tp}, graph, executable));
  if (registry.info().rank == 1) _exit(70);
  SayReport(registry.Destroy());
  for (const char* kind : {"communicators", "graphs", "graph executables"}) {
    Say(absl::StrCat(sim::LiveObjects()[kind], " ", kind, " left"));
  }
  _exit(0);  // MPI_Finalize would wait for the peer.
}

// Rank 1 is killed amid the steps, and the last rank stands by.
[[noreturn]] void ReplaceKilledRank() {
  const auto registry = Must(Registry::Create(MpiBootstrap(MPI_COMM_WORLD), {.spares = 1}));
  const int rank = registry->info().rank;
  const bool spare = rank == registry->info().size - 1;
  const auto step = [&] {
    COHORT_ASSIGN_OR_RETURN(const Group data, registry->Find(kData));
    return CheckSum(*registry, data);
  };
  if (!spare) Must(registry->Initialize({}));
  for (int steps = 0; !spare && step().ok(); ++steps) {
    if (rank == 1 && steps == 2) raise(SIGKILL);
  }
  const Registry::Change change = Must(spare ? registry->StandBy() : registry->Recover());
  Must(step());
  Say(absl::StrCat("lost ", change.lost.ToString(), ", places ",
                   absl::StrJoin(change.places, " ")));
  SayReport(registry->Destroy());
  _exit(0);  // MPI_Finalize would wait for the dead rank.
}

// Registered first, so it runs after the exit handlers of Cohort and CUDA.
void LookBack() {
  if (late_driver != nullptr) late_driver->cuCtxSynchronize();
  if (!background.valid()) return;
  const bool done = background.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  done ? SayReport(background.get()) : Say("the background teardown was not joined");
}

// A framework's own clean-up, registered before Cohort's and CUDA's and so run after them.
void CleanUpLate() {
  const Group tp = Must(global_registry->Find(kTensor));
  char byte = 0;
  const bool used =
      tp.Barrier().ok() || tp.stream().ok() || staging.Copy(&byte, &byte, 1, nullptr).ok();
  const Report report = global_registry->Destroy();
  Say(absl::StrCat("late|", used, "|", report.clean(), "|", report.error.message()));
  MPI_Finalize();
}

// With a deadline that no duplication of the communicator can meet.
int FinalizeAfterCreateTimedOut(bool last_rank_stays_away) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (!last_rank_stays_away || rank < size - 1) {
    const auto registry =
        Registry::Create(MpiBootstrap(MPI_COMM_WORLD), {.deadline = absl::Nanoseconds(1)});
    Say(absl::StatusCodeToString(registry.status().code()));
  }
  return MPI_Finalize();
}

int Main(const std::string& ending, const std::string& storage) {
  if (ending.starts_with("create-")) return FinalizeAfterCreateTimedOut(ending == "create-absent");
  if (ending == "replace") ReplaceKilledRank();
  std::atexit(LookBack);
  if (ending == "return") std::atexit([] { MPI_Finalize(); });
  if (ending == "clean-up") std::atexit(CleanUpLate);
  std::unique_ptr<Registry> local_registry;
  static std::unique_ptr<Registry> static_registry;
  std::unique_ptr<Registry>& registry = storage == "local"    ? local_registry
                                        : storage == "static" ? static_registry
                                                              : global_registry;
  // Where nothing should wait for the deadline, it is longer than the test's patience.
  Begin(registry, ending == "lose-peer" ? absl::Seconds(3) : absl::Minutes(10));
  if (ending == "clean-up") staging = registry->NewStaging(64).value_or(Staging());
  if (ending == "return" || ending == "clean-up") return 0;
  if (ending == "fork" && Fork(*registry)) return 0;
  if (ending == "lose-peer") LosePeerUnderGraph(*registry);
  if (ending == "background") background = registry->DestroyInBackground();
  if (ending == "throw") ThrowOnOneRank(std::move(registry));
  MPI_Finalize();

  // The negative controls.
  if (ending == "late-mpi") MPI_Barrier(MPI_COMM_WORLD);
  if (ending == "late-cuda") late_driver = Must(gpu::Driver::Load());
  return 0;
}

}  // namespace
}  // namespace cohort::test

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  return cohort::test::Main(argv[1], argv[2]);
}
