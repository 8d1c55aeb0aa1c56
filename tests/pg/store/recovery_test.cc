// A job of forked processes on the simulator, with a folder for a store and no MPI.

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iterator>

#include "gpu/device.h"
#include "pg/registry.h"
#include "pg/store.h"
#include "tests/sim/control.h"
#include "tests/support/matchers.h"

namespace cohort::test {
namespace {

constexpr int kRanks = 4;

// A file for each key. Writes go by rename and the lock dies with its holder, so a kill harms none.
class FolderStore : public KeyValueStore {
 public:
  explicit FolderStore(std::string folder) : folder_(std::move(folder)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    const std::string draft = folder_ + "/.draft" + std::to_string(getpid());
    std::ofstream(draft, std::ios::binary) << value;
    return rename(draft.c_str(), Path(key).c_str()) == 0 ? absl::OkStatus()
                                                         : absl::ErrnoToStatus(errno, key);
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    std::ifstream file(Path(key), std::ios::binary);
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    const int lock = Lock();
    const int64_t sum = std::stoll(Get(key)->value_or("0")) + amount;
    absl::Status status = Set(key, std::to_string(sum));
    close(lock);
    if (!status.ok()) return status;
    return sum;
  }
  absl::Status Delete(const std::string& key) override {
    const int lock = Lock();
    unlink(Path(key).c_str());
    close(lock);
    return absl::OkStatus();
  }

  std::vector<std::string> Files() const {
    std::vector<std::string> files;
    DIR* folder = opendir(folder_.c_str());
    while (const dirent* entry = readdir(folder)) {
      if (entry->d_name[0] != '.') files.emplace_back(entry->d_name);
    }
    closedir(folder);
    return files;
  }

 private:
  int Lock() const {
    const int lock = open(folder_.c_str(), O_RDONLY | O_CLOEXEC);
    flock(lock, LOCK_EX);
    return lock;
  }
  std::string Path(std::string key) const {
    std::ranges::replace(key, '/', '+');
    return folder_ + "/" + key;
  }

  const std::string folder_;
};

// The sum of rank + 1 over the group.
absl::StatusOr<int> SumOver(const Registry& registry, const Group& group) {
  COHORT_ASSIGN_OR_RETURN(const auto device, gpu::Device::Open(registry.info().device));
  COHORT_ASSIGN_OR_RETURN(const auto memory, gpu::MakeDeviceMemory(device, sizeof(int)));
  const gpu::ScopedContext context(*device);
  const auto copy = [&](void* to, void* from) -> absl::Status {
    COHORT_RETURN_IF_ERROR(COHORT_CU(device->driver(), cuMemcpyAsync, gpu::Address(to),
                                     gpu::Address(from), sizeof(int), nullptr));
    return COHORT_CU(device->driver(), cuStreamSynchronize, nullptr);
  };
  int value = registry.info().rank + 1;
  COHORT_RETURN_IF_ERROR(copy(memory.get(), &value));
  COHORT_RETURN_IF_ERROR(group.AllReduce(memory.get(), memory.get(), 1, kInt32, kSum));
  COHORT_RETURN_IF_ERROR(copy(&value, memory.get()));
  return value;
}

void ExpectSum(const Registry& registry, const absl::StatusOr<Group>& group, int expected) {
  ASSERT_OK(group);
  ASSERT_OK_AND_ASSIGN(const int sum, SumOver(registry, *group));
  EXPECT_EQ(sum, expected);
}

class RecoveryTest : public testing::Test {
 protected:
  RecoveryTest() {
    std::string folder = std::string(std::getenv("TMPDIR")) + "/store.XXXXXX";
    store_ = std::make_shared<FolderStore>(mkdtemp(folder.data()));
  }

  absl::StatusOr<std::unique_ptr<Registry>> Create(int rank) const {
    return Registry::Create(StoreBootstrap(store_, rank, kRanks),
                            {.device = rank, .deadline = absl::Seconds(4)});
  }

  // Runs each rank in a process of its own. All must pass, but for the victim, which must be
  // killed.
  static void RunRanks(int victim, const std::function<void(int rank)>& body) {
    std::vector<pid_t> children;
    for (int rank = 0; rank < kRanks; ++rank) {
      if (children.emplace_back(fork()) != 0) continue;
      body(rank);
      EXPECT_EQ(sim::LiveCommunicators(), 0);
      _exit(HasFailure() ? 1 : 0);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      int status = -1;
      waitpid(children[rank], &status, 0);
      EXPECT_EQ(status, rank == victim ? SIGKILL : 0) << "rank " << rank;
    }
  }

  // Kills the victim once every rank has got here.
  void Kill(int victim, int rank) const {
    ASSERT_OK(store_->Add("arrived", 1));
    if (rank != victim) return;
    while (*store_->Add("arrived", 0) < kRanks) usleep(1000);
    ASSERT_OK(store_->Delete("arrived"));
    raise(SIGKILL);
  }

  void ExpectOnlyInboxOf(int rank) const {
    EXPECT_FALSE(store_->Files().empty());
    for (const std::string& file : store_->Files()) {
      EXPECT_TRUE(Mentions(file, {"+inbox+" + std::to_string(rank)}));
    }
  }

  std::shared_ptr<FolderStore> store_;
};

TEST_F(RecoveryTest, RegistriesComeAndGoAndLeaveNoKey) {
  RunRanks(-1, [&](int rank) {
    for (int life = 0; life < 2; ++life) {
      ASSERT_OK_AND_ASSIGN(const auto registry, Create(rank));
      ASSERT_OK(registry->Initialize({.tp = 2}));
      ExpectSum(*registry, registry->Find(kTensor), rank < 2 ? 3 : 7);
      const Report report = registry->Destroy();
      EXPECT_TRUE(report.clean() && report.forced.ok()) << report.ToString();
    }
  });
  EXPECT_EQ(store_->Files(), std::vector<std::string>());
}

TEST_F(RecoveryTest, SurvivorsOfRankZeroMakeANewLayout) {
  RunRanks(0, [&](int rank) {
    ASSERT_OK_AND_ASSIGN(const auto registry, Create(rank));
    ASSERT_OK(registry->Initialize({.tp = 2}));
    ExpectSum(*registry, registry->Find("tp-dp"), 10);
    Kill(0, rank);

    const absl::Status roll = registry->RollCall();
    ASSERT_EQ(AbsentRanks(roll).ToVector(), std::vector{0}) << roll;
    EXPECT_TRUE(registry->Abort("a rank is lost").clean());
    ASSERT_OK(registry->Initialize({.tp = 3}, Members::Range(1, 3)));
    ExpectSum(*registry, registry->Find(kTensor), 9);
    const Report report = registry->Destroy();
    EXPECT_TRUE(report.clean() && report.forced.ok()) << report.ToString();
  });
  ExpectOnlyInboxOf(0);
}

TEST_F(RecoveryTest, SurvivorsAbortAndThenShrinkAGroup) {
  RunRanks(2, [&](int rank) {
    ASSERT_OK_AND_ASSIGN(const auto registry, Create(rank));
    ASSERT_OK_AND_ASSIGN(const Group all, registry->Default());
    ExpectSum(*registry, all, 10);
    Kill(2, rank);

    EXPECT_TRUE(registry->Abort("a rank is lost").clean());
    const absl::Status roll = registry->RollCall();
    ASSERT_EQ(AbsentRanks(roll).ToVector(), std::vector{2}) << roll;
    ExpectSum(*registry, registry->Shrink(all, AbsentRanks(roll)), 7);
    const Report report = registry->Destroy();
    EXPECT_TRUE(report.clean() && report.forced.ok()) << report.ToString();
  });
  ExpectOnlyInboxOf(2);
}

}  // namespace
}  // namespace cohort::test
