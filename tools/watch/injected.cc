// The library that cohort-watch has the CUDA driver and NCCL load into a program. It starts no
// thread, keeps no descriptor, prints nothing and never fails a call.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>

#include "tools/watch/record.h"
#include "witness/driver_tap.h"

namespace cohort::tools::watch {
namespace {

class Recorder {
 public:
  // Null if nobody watches. Never destroyed, since events go on while the process exits.
  static Recorder* Get() {
    static Recorder* const recorder = Start();
    return recorder;
  }

  void Communicator(Record::Kind kind, int64_t shape) {
    if (IsForkedChild()) return;
    const std::lock_guard lock(mutex_);
    Levels levels = record_.last;
    levels[kCommunicators] += kind == Record::kMade ? 1 : -1;
    Note(kind, levels, shape);
  }

 private:
  Recorder(std::string path, std::string seal) : path_(std::move(path)), seal_(std::move(seal)) {}

  static Recorder* Start() {
    const char* const folder = std::getenv(kFolderVariable);
    if (folder == nullptr) return nullptr;
    std::string path = std::string(folder) + "/XXXXXX";
    std::string seal = std::string(folder) + kSeal;
    const int file = mkostemp(path.data(), O_CLOEXEC);
    if (file < 0) {
      unlink(seal.c_str());
      return nullptr;
    }
    close(file);

    auto* const recorder = new Recorder(std::move(path), std::move(seal));
    std::string problem = "--no_driver was given";
    if (const char* off = std::getenv(kNoDriverVariable); off == nullptr || *off == '\0') {
      recorder->tap_.emplace([recorder](const auto& counts) { recorder->Driver(counts); });
      problem = recorder->tap_->problem();
    }
    Header header = {.pid = recorder->pid_};
    std::tie(header.rank, header.ranks) = LauncherRank();
    const internal::Launcher* const torchrun = internal::FindLauncher(internal::Launcher::kTorch);
    const int local_ranks = torchrun != nullptr ? torchrun->local_size() : -1;
    header.ranks_started = local_ranks > 0 ? local_ranks : header.ranks;
    std::strncpy(header.program.data(), program_invocation_short_name, header.program.size() - 1);
    problem.copy(header.driver_problem.data(), header.driver_problem.size() - 1);
    const std::lock_guard lock(recorder->mutex_);
    recorder->Write(&header, sizeof(header), 0);
    return recorder;
  }

  // It must not write its parent's file, nor take a lock that a vanished thread may hold.
  bool IsForkedChild() const { return getpid() != pid_; }

  void Driver(const witness::DriverCounts& counts) {
    using witness::Resource;
    if (IsForkedChild()) return;
    const auto count = [&](Resource resource) { return counts[static_cast<size_t>(resource)]; };
    const std::lock_guard lock(mutex_);
    Levels levels = record_.last;
    levels[kMulticastObjects] = count(Resource::kMulticastObjects);
    levels[kMulticastBindings] = count(Resource::kMulticastBindings);
    levels[kDriverMemory] =
        count(Resource::kAllocationBytes) + count(Resource::kDeviceAllocationBytes);
    levels[kPinnedMemory] = count(Resource::kPinnedBytes);
    if (levels == record_.last) return;
    record_.bindings_made = count(Resource::kBindingsMade);
    const bool made = levels[kMulticastObjects] > record_.last[kMulticastObjects];
    Note(made ? Record::kMulticastMade : Record::kDriver, levels, 0);
  }

  void Note(Record::Kind kind, const Levels& levels, int64_t shape) {
    // Doubles with every thousand plain records, so that a long run's file stays small.
    const int64_t merge_nanoseconds = int64_t{5'000'000} << (driver_records_ / 1000);
    const int64_t now = Nanoseconds();
    if (records_ == 0 || kind != Record::kDriver || now - record_.nanoseconds > merge_nanoseconds) {
      record_ = {now, kind, shape, record_.bindings_made, levels, levels, levels};
      ++records_;
      if (kind == Record::kDriver) ++driver_records_;
    }
    for (int gauge = 0; gauge < kGaugeCount; ++gauge) {
      record_.low[gauge] = std::min(record_.low[gauge], levels[gauge]);
      record_.high[gauge] = std::max(record_.high[gauge], levels[gauge]);
    }
    record_.last = levels;
    Write(&record_, sizeof(record_), sizeof(Header) + (records_ - 1) * sizeof(Record));
  }

  // Opens the file each time: the program may close descriptors that it does not know.
  void Write(const void* data, ssize_t size, off_t offset) {
    const int saved_errno = errno;
    const int file = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    const bool written = file >= 0 && pwrite(file, data, size, offset) == size;
    if (file >= 0) close(file);
    if (!written) unlink(seal_.c_str());
    errno = saved_errno;
  }

  const std::string path_;
  const std::string seal_;
  const pid_t pid_ = getpid();
  std::optional<witness::DriverTap> tap_;

  std::mutex mutex_;
  Record record_;  // The latest.
  int64_t records_ = 0;
  int64_t driver_records_ = 0;
};

int StartEvent(void* /*context*/, void** event, void* /*description*/) {
  *event = nullptr;
  return 0;
}

int StopEvent(void* /*event*/) { return 0; }

int RecordEventState(void* /*event*/, int /*state*/, void* /*arguments*/) { return 0; }

int Finalize(void* context) {
  if (context != nullptr) static_cast<Recorder*>(context)->Communicator(Record::kDestroyed, 0);
  return 0;
}

int InitV5(void** context, uint64_t /*id*/, int* mask, const char* /*name*/, int nodes, int ranks,
           int rank, void* /*logger*/) {
  Recorder* const recorder = Recorder::Get();
  *context = recorder;
  // All communicators share the mask, and other threads read it.
  if (__atomic_load_n(mask, __ATOMIC_RELAXED) != 0) __atomic_store_n(mask, 0, __ATOMIC_RELAXED);
  if (recorder != nullptr) {
    recorder->Communicator(Record::kMade, int64_t{nodes} << 42 ^ int64_t{ranks} << 21 ^ rank);
  }
  return 0;
}

int InitV4(void** context, int* mask, const char* name, uint64_t id, int nodes, int ranks, int rank,
           void* logger) {
  return InitV5(context, id, mask, name, nodes, ranks, rank, logger);
}

}  // namespace

// NCCL's profiler interface. It calls `init` and `finalize` once for each communicator; with an
// empty mask it reports no operations, and so runs at full speed. Results are ncclResult_t.
template <typename Init>
struct Profiler {
  const char* name = "cohort-watch";
  Init* init;
  decltype(&StartEvent) start_event = StartEvent;
  decltype(&StopEvent) stop_event = StopEvent;
  decltype(&RecordEventState) record_event_state = RecordEventState;
  decltype(&Finalize) finalize = Finalize;
};

extern "C" {

// NCCL takes the newest version that it knows, and later releases still accept these.
constinit Profiler<decltype(InitV4)> ncclProfiler_v4 = {.init = InitV4};
constinit Profiler<decltype(InitV5)> ncclProfiler_v5 = {.init = InitV5};
constinit Profiler<decltype(InitV5)> ncclProfiler_v6 = {.init = InitV5};

// The driver calls it from cuInit. Without that, the first communicator starts the recording.
int InitializeInjection() {
  static std::atomic_flag entered;  // Starting CUPTI may call cuInit again.
  if (!entered.test_and_set()) Recorder::Get();
  return 1;
}

}  // extern "C"

}  // namespace cohort::tools::watch
