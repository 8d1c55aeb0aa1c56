// Errors, and the calls that go from Cohort to the caller.
#include "pg/c/callbacks.h"

#include <optional>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "base/mutex.h"
#include "pg/c/handles.h"
#include "pg/store.h"
#include "topology/version.h"

struct cohort_value {
  std::optional<std::string> bytes;
};

namespace cohort::internal {
namespace {

// One for the process, like the language runtime that it protects. Threads may use it during exit.
struct Gate {
  Mutex mutex;
  CondVar idle;
  int running ABSL_GUARDED_BY(mutex) = 0;
  bool closed ABSL_GUARDED_BY(mutex) = false;
};

Gate& TheGate() {
  static absl::NoDestructor<Gate> gate;
  return *gate;
}

// For when there is no memory to make an error. Without a message, it needs none itself.
cohort_error* ReserveError() {
  static absl::NoDestructor<cohort_error> error(absl::ResourceExhaustedError(""));
  return error.get();
}

class CallbackStore : public KeyValueStore {
 public:
  explicit CallbackStore(const cohort_store& store) : store_(store) {}

  ~CallbackStore() override {
    if (!owns_context_ || store_.release == nullptr) return;
    CallBack([&]() -> cohort_error* {
      store_.release(store_.context);
      return nullptr;
    }).IgnoreError();
  }

  void TakeContext() { owns_context_ = true; }

  absl::Status Set(const std::string& key, const std::string& value) override {
    return CallBack(
        [&] { return store_.set(store_.context, key.c_str(), value.data(), value.size()); });
  }

  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    cohort_value value;
    COHORT_RETURN_IF_ERROR(
        CallBack([&] { return store_.get(store_.context, key.c_str(), &value); }));
    return std::move(value.bytes);
  }

  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    int64_t sum = 0;
    COHORT_RETURN_IF_ERROR(
        CallBack([&] { return store_.add(store_.context, key.c_str(), amount, &sum); }));
    return sum;
  }

  absl::Status Delete(const std::string& key) override {
    return CallBack([&] { return store_.remove(store_.context, key.c_str()); });
  }

 private:
  const cohort_store store_;
  bool owns_context_ = false;
};

cohort_error* OnCallbacks(
    const cohort_store* store, cohort_bootstrap** bootstrap,
    absl::FunctionRef<std::unique_ptr<Bootstrap>(std::shared_ptr<KeyValueStore>)> make) {
  return Guard([&] {
    COHORT_REQUIRE(bootstrap);
    COHORT_ASSIGN_OR_RETURN(const auto calls, ReadStruct<cohort_store>(store, "cohort_store"));
    if (!calls.set || !calls.get || !calls.add || !calls.remove) {
      return absl::InvalidArgumentError("a cohort_store needs all of set, get, add and remove");
    }
    const auto adapter = std::make_shared<CallbackStore>(calls);
    *bootstrap = new cohort_bootstrap{make(adapter)};
    adapter->TakeContext();
    return absl::OkStatus();
  });
}

}  // namespace

absl::Status CallBack(absl::FunctionRef<cohort_error*()> callback) {
  Gate& gate = TheGate();
  {
    const MutexLock lock(gate.mutex);
    if (gate.closed)
      return absl::UnavailableError("callbacks have stopped: the process is exiting");
    ++gate.running;
  }
  absl::Cleanup leave = [&] {
    const MutexLock lock(gate.mutex);
    if (--gate.running == 0) gate.idle.NotifyAll();
  };
  cohort_error* returned = nullptr;
  cohort_error* thrown = Guard([&] {
    returned = callback();
    return absl::OkStatus();
  });
  cohort_error* error = thrown != nullptr ? thrown : returned;
  absl::Status status = error == nullptr ? absl::OkStatus() : error->status;
  cohort_error_free(error);
  return status;
}

}  // namespace cohort::internal

using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

int cohort_api_version() { return COHORT_API_VERSION; }

// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it views a literal.
const char* cohort_version() { return cohort::kVersion.data(); }

// NOLINTNEXTLINE(readability-non-const-parameter)
void cohort_string_free(char* text) { delete[] text; }

bool cohort_stop_callbacks(double wait_seconds) {
  Gate& gate = TheGate();
  const MutexLock lock(gate.mutex);
  gate.closed = true;
  const Instant until = Now() + absl::Seconds(wait_seconds > 0 ? wait_seconds : 0);
  while (gate.running > 0) {
    if (!gate.idle.Wait(gate.mutex, until)) return false;
  }
  return true;
}

cohort_error* cohort_error_new(cohort_code code, const char* message) {
  if (code <= COHORT_OK || code > COHORT_UNAUTHENTICATED) code = COHORT_UNKNOWN;
  try {
    return new cohort_error(absl::Status(static_cast<absl::StatusCode>(code), Text(message)));
  } catch (const std::bad_alloc&) {
    return ReserveError();
  }
}

void cohort_error_free(cohort_error* error) {
  if (error != ReserveError()) delete error;
}

cohort_code cohort_error_code(const cohort_error* error) {
  return error == nullptr ? COHORT_OK : error->status.raw_code();
}

const char* cohort_error_message(const cohort_error* error) {
  if (error == ReserveError()) return "out of host memory";
  return error == nullptr ? "" : error->message.c_str();
}

bool cohort_error_is_stale(const cohort_error* error) {
  return error != nullptr && cohort::IsStale(error->status);
}

size_t cohort_error_absent_ranks(const cohort_error* error, int* ranks, size_t capacity) {
  if (error == nullptr) return 0;
  size_t count = 0;
  cohort_error_free(Guard([&] {
    const std::vector<int> absent = cohort::AbsentRanks(error->status).ToVector();
    count = absent.size();
    if (ranks != nullptr) std::copy_n(absent.begin(), std::min(count, capacity), ranks);
    return absl::OkStatus();
  }));
  return count;
}

cohort_error* cohort_value_set(cohort_value* value, const void* bytes, size_t size) {
  return Guard([&] {
    COHORT_REQUIRE(value);
    if (size > 0) COHORT_REQUIRE(bytes);
    value->bytes = size == 0 ? "" : std::string(static_cast<const char*>(bytes), size);
    return absl::OkStatus();
  });
}

cohort_error* cohort_store_bootstrap(const cohort_store* store, int rank, int size,
                                     const char* prefix, cohort_bootstrap** bootstrap) {
  return OnCallbacks(store, bootstrap, [&](auto adapter) {
    return cohort::StoreBootstrap(std::move(adapter), rank, size, Text(prefix, "cohort"));
  });
}

cohort_error* cohort_join_bootstrap(const cohort_store* store, const char* prefix,
                                    cohort_bootstrap** bootstrap) {
  return OnCallbacks(store, bootstrap, [&](auto adapter) {
    return cohort::JoinBootstrap(std::move(adapter), Text(prefix, "cohort"));
  });
}

void cohort_bootstrap_free(cohort_bootstrap* bootstrap) { delete bootstrap; }
