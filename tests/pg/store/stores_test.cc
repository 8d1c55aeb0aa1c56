// The stores that come with Cohort, their addresses, and the bootstrap from the environment.

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "pg/coordination/transport.h"
#include "tests/pg/store/backing.h"
#include "tests/support/matchers.h"

namespace cohort::test {
namespace {

namespace fs = std::filesystem;

class AnyStore : public testing::Test {
 protected:
  const std::unique_ptr<Backing> backing_ = Backing::Chosen();
  const std::shared_ptr<KeyValueStore> store_ = backing_->Open();
};

TEST_F(AnyStore, KeepsAnyKeysApartAndAnyBytesWhole) {
  const std::vector<std::string> keys = {"a/b", "a+b", "a%2bb", "..", "../x", "~", "a b\r\n", "é"};
  for (const std::string& key : keys) {
    EXPECT_EQ(*store_->Get(key), std::nullopt) << key;
    ASSERT_OK(store_->Set(key, "old"));
    ASSERT_OK(store_->Set(key, key + std::string(100'000, '\0')));
  }
  for (const std::string& key : keys) {
    EXPECT_TRUE(*backing_->Open()->Get(key) == key + std::string(100'000, '\0')) << key;
    EXPECT_OK(store_->Delete(key));
    EXPECT_OK(store_->Delete(key));
  }
  EXPECT_TRUE(backing_->Keys().empty());
}

TEST_F(AnyStore, ACounterStartsAtZeroAgainOnceDeleted) {
  EXPECT_EQ(*store_->Add("count", 0), 0);
  EXPECT_EQ(*store_->Add("count", -3), -3);
  EXPECT_EQ(*store_->Add("count", INT64_MAX), INT64_MAX - 3);
  ASSERT_OK(store_->Delete("count"));
  EXPECT_EQ(*store_->Add("count", 1), 1);
}

// The interface does not ask for this, and PyTorch's TCPStore wraps round.
TEST_F(AnyStore, ACounterDoesNotOverflow) {
  ASSERT_OK(store_->Add("count", INT64_MAX - 3));
  EXPECT_FALSE(store_->Add("count", 4).ok());
}

TEST_F(AnyStore, RacingAddsEachGetASumOfTheirOwn) {
  constexpr int kAdders = 6, kAdds = 300;
  std::vector<std::future<std::vector<int64_t>>> adders(kAdders);
  for (auto& adder : adders) {
    adder = std::async(std::launch::async, [store = backing_->Open()] {
      std::vector<int64_t> sums;
      for (int i = 0; i < kAdds; ++i) {
        sums.push_back(store->Add("count", 1).value_or(0));
        EXPECT_GE(store->Add("count", 0).value_or(0), sums.back());
        // Another counter is made and removed from all sides at once.
        EXPECT_OK(store->Add("churn", 1));
        EXPECT_OK(store->Delete("churn"));
      }
      return sums;
    });
  }
  std::set<int64_t> all;
  for (auto& adder : adders) {
    for (const int64_t sum : adder.get()) all.insert(sum);
  }
  EXPECT_EQ(all.size(), kAdders * kAdds);
  EXPECT_EQ(*all.begin(), 1);
  EXPECT_EQ(*all.rbegin(), kAdders * kAdds);
  EXPECT_EQ(backing_->Keys().size(), 1);
}

TEST_F(AnyStore, AProcessThatIsFrozenInACallHoldsUpNoOther) {
  ASSERT_OK(store_->Add("count", 1));  // The child inherits a connection.
  const pid_t child = fork();
  while (child == 0) {
    if (!store_->Add("count", 1).ok()) _exit(1);
  }
  for (int i = 0; i < 30; ++i) {
    for (const int64_t seen = *store_->Add("count", 0); *store_->Add("count", 0) == seen;) {
      ASSERT_EQ(waitpid(child, nullptr, WNOHANG), 0);
    }
    kill(child, SIGSTOP);
    waitpid(child, nullptr, WUNTRACED);
    EXPECT_OK(store_->Add("count", 1));
    kill(child, SIGCONT);
  }
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST(FolderStore, IsMadeForItsUserAloneWhateverTheUmask) {
  const Folder top;
  const mode_t before = umask(0);
  const auto store = *OpenStore("file://" + top.path() + "/a%20b/c/");
  EXPECT_OK(store->Set("value", "x"));
  EXPECT_OK(store->Add("count", 1));
  umask(before);
  int entries = 0;
  for (const auto& entry : fs::recursive_directory_iterator(top.path())) {
    EXPECT_EQ(entry.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << entry;
    ++entries;
  }
  EXPECT_EQ(entries, 5);
  EXPECT_TRUE(fs::is_directory(top.path() + "/a b/c"));
}

TEST(FolderStore, KeepsToAFolderOfItsOwnInOneThatOthersCanWrite) {
  Folder shared, elsewhere;
  fs::permissions(shared.path(), fs::perms::all);
  const std::string own = absl::StrCat(shared.path(), "/cohort-", geteuid());
  ASSERT_OK(shared.Open()->Set("key", "x"));
  EXPECT_TRUE(fs::exists(own + "/key.cohort-key"));

  fs::remove_all(own);
  fs::create_directory_symlink(elsewhere.path(), own);
  EXPECT_TRUE(Fails(shared.Open()->Set("key", "x"), {"PERMISSION_DENIED", own}));
  EXPECT_TRUE(fs::is_empty(elsewhere.path()));
}

TEST(FolderStore, DropsOnlyItsOwnKeysAndOnlyOnceExpired) {
  Folder folder;
  const auto store = folder.Open();
  for (const char* key : {"old", "young"}) ASSERT_OK(store->Set(key, "x"));
  for (const char* key : {"old-count", "renewed"}) ASSERT_OK(store->Add(key, 1));
  std::ofstream(folder.path() + "/notes.txt") << "the user's";
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::days(8);
  for (const auto& entry : fs::directory_iterator(folder.path())) {
    if (entry.path().stem() != "young") fs::last_write_time(entry, long_ago);
  }
  fs::last_write_time(folder.path(), long_ago);
  ASSERT_OK(store->Add("renewed", 0));

  ASSERT_OK(folder.Open()->Get("any"));
  const std::map<std::string, std::string> kept = {
      {"notes", "the user's"}, {"renewed", ""}, {"young", "x"}};
  EXPECT_EQ(folder.Keys(), kept);
}

TEST(FolderStore, AWriteThatDoesNotFitSaysSoAndChangesNothing) {
  Folder folder;
  const auto store = folder.Open();
  ASSERT_OK(store->Set("key", "old"));
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small = {10, before.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const absl::Status status = store->Set("key", "more than ten bytes");
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_TRUE(Fails(status, {"cannot write in the folder " + folder.path(), "too large"}));
  EXPECT_EQ(*store->Get("key"), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(FolderStore, APathThatIsNoFolderIsNamed) {
  EXPECT_TRUE(Fails((*OpenStore("file:///dev/null/keys"))->Set("key", "x"),
                    {"/dev/null/keys", "Not a directory"}));
}

TEST(ValkeyStore, ErrorsNameTheServerAndNeverThePassword) {
  Valkey server;
  const auto set = [](const std::string& address) { return (*OpenStore(address))->Set("k", "v"); };
  EXPECT_TRUE(Fails(set(server.Address("")), {"127.0.0.1:", "needs a password"}));
  const absl::Status wrong = set(server.Address(":hunter2@"));
  EXPECT_TRUE(Fails(wrong, {"PERMISSION_DENIED", "refused the user or the password"}));
  // This one quotes the words that it does not know.
  const Valkey deaf({"--rename-command", "AUTH", ""});
  const absl::Status unknown = set(deaf.Address(":hunter2@"));
  server.Kill();
  const absl::Status gone = set(server.Address(":hunter2@"));
  EXPECT_TRUE(Fails(gone, {"cannot reach", "127.0.0.1:", "refused"}));
  for (const absl::Status& status : {wrong, unknown, gone}) {
    EXPECT_FALSE(status.ok() || Mentions(status.ToString(), {"hunter2"})) << status;
  }
}

TEST(ValkeyStore, WorksForAUserWithTheDocumentedRightsAndInAnotherDatabase) {
  Valkey server;
  server.Ask({"ACL", "SETUSER", "job", "on", ">a%b c", "~cohort/*", "+get", "+set", "+del",
              "+incrby", "+expire", "+select", "+info"});
  const auto store = *OpenStore(server.Address("job:a%25b%20c@") + "/3");
  EXPECT_OK(store->Set("cohort/key", "x"));
  EXPECT_OK(store->Add("cohort/count", 1));
  EXPECT_OK(store->Delete("cohort/count"));
  EXPECT_EQ(*store->Get("cohort/key"), "x");
  EXPECT_TRUE(Fails(store->Set("other", "x"), {"NOPERM"}));
  EXPECT_TRUE(server.Keys().empty());
}

TEST(ValkeyStore, EveryKeyExpires) {
  Valkey server;
  ASSERT_OK(server.Open()->Set("value", "x"));
  ASSERT_OK(server.Open()->Add("count", 1));
  for (const char* key : {"value", "count"}) {
    EXPECT_NEAR(std::stoi(server.Ask({"TTL", key})[0]), 7 * 86400, 3600) << key;
  }
}

TEST(ValkeyStore, OutlivesAClosedConnectionButNotARestart) {
  Valkey server;
  const auto store = server.Open();
  ASSERT_OK(store->Add("count", 1));
  ASSERT_EQ(server.Ask({"CLIENT", "KILL", "TYPE", "normal"})[0], "1");
  EXPECT_EQ(store->Add("count", 1).value_or(0), 2);
  server.Kill();
  if (!server.Start()) GTEST_SKIP() << "another program has taken the port";
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(Fails(store->Add("count", 1).status(), {"DATA_LOSS", "has restarted"}));
  }
}

TEST(ValkeyStore, AFullServerSaysSo) {
  Valkey server({"--maxmemory", "1"});
  EXPECT_TRUE(Fails(server.Open()->Set("key", "x"), {"RESOURCE_EXHAUSTED", "maxmemory"}));
}

TEST(Address, ABadOneSaysWhyAndIsNotQuoted) {
  const std::map<std::string, std::string> faults = {
      {"", "what kind"},
      {"/hunter2", "what kind"},
      {"file://hunter2/keys", "absolute path"},
      {"file:///hunter2%00", "zero character"},
      {"hunter2://localhost", "unknown kind"},
      {"rediss://:hunter2@localhost", "TLS"},
      {"redis://:hunter2", "no valid host"},
      {"redis://:hunter2@", "no valid host"},
      {"redis://:hunter2@[::1", "no valid host"},
      {"redis://user:hunter2", "port"},
      {"redis://:hunter2@localhost:65536", "port"},
      {"redis://localhost/hunter2", "database"},
      {"redis://localhost?password=hunter2", "question mark"}};
  for (const auto& [address, fault] : faults) {
    const absl::Status status = OpenStore(address).status();
    EXPECT_TRUE(Fails(status, {"INVALID_ARGUMENT", fault})) << address;
    EXPECT_FALSE(Mentions(status.ToString(), {"hunter2"})) << status;
  }
  for (const char* address :
       {" REDIS://localhost/\r\n", "valkey://[::1]:7", "file://localhost/a"}) {
    EXPECT_OK(OpenStore(address)) << address;
  }
}

// What a process finds whose environment has these words.
absl::StatusOr<Launch> LaunchWith(const std::string& words, const char* name = "registry") {
  const std::map<std::string, std::string> variables = [&] {
    std::map<std::string, std::string> read;
    for (const std::string_view word : absl::StrSplit(words, ' ', absl::SkipEmpty())) {
      read.insert(absl::StrSplit(word, absl::MaxSplits('=', 1)));
    }
    return read;
  }();
  for (const auto& [variable, value] : variables) setenv(variable.c_str(), value.c_str(), 1);
  auto launch = EnvironmentBootstrap(name);
  for (const auto& [variable, value] : variables) unsetenv(variable.c_str());
  return launch;
}

TEST(Environment, GivesThePlaceUnderEachLauncher) {
  const std::string torchrun = " RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 TORCHELASTIC_RUN_ID=none";
  const std::string mpirun =
      " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0";
  const std::string batch = " SLURM_PROCID=0 SLURM_NTASKS=6";
  const std::string srun = " SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=6 SLURM_LOCALID=2";
  const std::map<std::string, std::string> places = {
      {"", "0 of 1, 0"},
      {batch, "0 of 1, 0"},
      {torchrun, "5 of 8, 1"},
      {mpirun, "3 of 4, 0"},
      {srun, "4 of 6, 2"},
      {"RANK=1 WORLD_SIZE=2", "1 of 2, -1"},
      {"PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0", "2 of 3, 0"},
      {srun + " PMI_RANK=4 PMI_SIZE=6", "4 of 6, 2"},
      {srun + torchrun, "5 of 8, 1"},
      {mpirun + torchrun, "5 of 8, 1"},
      {srun + mpirun, "3 of 4, 0"},
      {mpirun + " RANK=0 WORLD_SIZE=2", "3 of 4, 0"},
      {srun + " RANK=0 WORLD_SIZE=6", "4 of 6, 2"}};
  for (const auto& [words, place] : places) {
    ASSERT_OK_AND_ASSIGN(const Launch launch, LaunchWith(words + " COHORT_STORE=file:///unused"));
    EXPECT_EQ(absl::StrCat(launch.rank, " of ", launch.size, ", ", launch.local_rank), place)
        << words;
  }
}

TEST(Environment, NeedsAStoreOnlyOnSeveralNodes) {
  for (const auto& [words, one, several] :
       {std::tuple("RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=", "4", "2"),
        {"RANK=1 WORLD_SIZE=4 MASTER_ADDR=", "127.0.0.1", "node1"},
        {"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_NNODES=9 SLURM_STEP_NUM_NODES=", "1", "2"},
        {"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=", "4", "2"}}) {
    EXPECT_OK(LaunchWith(absl::StrCat(words, one)));
    EXPECT_TRUE(Fails(LaunchWith(absl::StrCat(words, several)).status(),
                      {"rank 1 of 4", "set COHORT_STORE"}));
  }
}

TEST(Environment, AMistakeMakesNoJobOfOneRank) {
  for (const char* words :
       {"RANK=4 WORLD_SIZE=4", "RANK=1", "WORLD_SIZE=4", "RANK=1x WORLD_SIZE=4"}) {
    EXPECT_TRUE(Fails(LaunchWith(words).status(), {"0 <= RANK < WORLD_SIZE"})) << words;
  }
  EXPECT_TRUE(Fails(LaunchWith("COHORT_STORE=/keys").status(), {"COHORT_STORE: ", "file:///"}));
}

// All of them meet at once, in one folder.
TEST(Environment, JobsAndNamesOnOneStoreKeepApart) {
  Folder folder;
  const std::string torchrun = "WORLD_SIZE=2 RANK=";
  const std::string srun = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=";
  const std::vector<std::tuple<std::string, std::string, const char*>> jobs = {
      {torchrun, "", "registry"},
      {torchrun, "", "second"},
      {torchrun, "MASTER_PORT=1", "registry"},
      {torchrun, "TORCHELASTIC_RUN_ID=b", "registry"},
      {torchrun, "COHORT_JOB_ID=../a", "registry"},
      {torchrun, "COHORT_JOB_ID=" + std::string(300, 'x'), "registry"},
      {srun, "SLURM_JOB_ID=1 SLURM_STEP_ID=0", "registry"},
      {srun, "SLURM_JOB_ID=1 SLURM_STEP_ID=1", "registry"}};
  std::vector<Launch> launches;
  for (const auto& [rank_is, id, name] : jobs) {
    for (int rank = 0; rank < 2; ++rank) {
      // Nodes may count their restarts differently.
      ASSERT_OK_AND_ASSIGN(
          launches.emplace_back(),
          LaunchWith(absl::StrCat(rank_is, rank, " TORCHELASTIC_RESTART_COUNT=", rank,
                                  " COHORT_STORE=file://", folder.path(), " ", id),
                     name));
    }
  }
  const internal::Instant until = internal::Now() + absl::Seconds(60);
  std::vector<std::jthread> ranks;
  ranks.reserve(launches.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    ranks.emplace_back([&, i] {
      auto& transport = static_cast<internal::Transport&>(*launches[i].bootstrap);
      ASSERT_OK(transport.Connect(until));
      ASSERT_OK(transport.Post(1 - transport.rank(), std::to_string(i / 2)));
      std::optional<internal::Transport::Packet> packet;
      while (!(packet = *transport.Poll()) && internal::Now() < until) usleep(1000);
      EXPECT_EQ(packet ? packet->bytes : "nothing", std::to_string(i / 2));
    });
  }
  ranks.clear();
  launches.clear();
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

}  // namespace
}  // namespace cohort::test
