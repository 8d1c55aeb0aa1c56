#include "tests/pg/store/backing.h"

#include <hiredis/hiredis.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <mutex>
#include <stdexcept>

namespace cohort::test {
namespace {

class MemoryStore : public KeyValueStore {
 public:
  absl::Status Set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    keys_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    const auto found = keys_.find(key);
    if (found == keys_.end()) return std::nullopt;
    return found->second;
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    const std::lock_guard lock(mutex_);
    std::string& value = keys_.try_emplace(key, "0").first->second;
    value = std::to_string(std::stoll(value) + amount);
    return std::stoll(value);
  }
  absl::Status Delete(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    keys_.erase(key);
    return absl::OkStatus();
  }
  std::map<std::string, std::string> Keys() {
    const std::lock_guard lock(mutex_);
    return keys_;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> keys_;
};

class Memory : public Backing {
 public:
  std::shared_ptr<KeyValueStore> Open() override { return store_; }
  std::map<std::string, std::string> Keys() override { return store_->Keys(); }

 private:
  const std::shared_ptr<MemoryStore> store_ = std::make_shared<MemoryStore>();
};

std::string Contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

int FreePort() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(probe, generic, size) != 0 || getsockname(probe, generic, &size) != 0) std::abort();
  close(probe);
  return ntohs(address.sin_port);
}

}  // namespace

std::unique_ptr<Backing> Backing::Chosen() {
  const char* const kind = std::getenv("COHORT_TEST_STORE");
  if (kind == nullptr) return std::make_unique<Memory>();
  if (kind == std::string("folder")) return std::make_unique<Folder>();
  return std::make_unique<Valkey>();
}

Folder::Folder() : path_(std::filesystem::temp_directory_path() / "store.XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

Folder::~Folder() {
  std::error_code error;
  std::filesystem::remove_all(path_, error);
}

std::map<std::string, std::string> Folder::Keys() {
  std::map<std::string, std::string> keys;
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    std::string key = entry.path().stem();
    if (key.starts_with('~')) continue;  // A draft.
    std::ranges::replace(key, '+', '/');
    std::error_code error;
    keys[key] = entry.is_regular_file(error) ? Contents(entry.path()) : "";
  }
  return keys;
}

Valkey::Valkey(std::vector<std::string> flags) : flags_(std::move(flags)) {
  for (int tries = 0; tries < 5; ++tries) {
    port_ = FreePort();
    if (Start()) return;
  }
  throw std::runtime_error("valkey-server does not start");
}

bool Valkey::Start() {
  const Folder scratch;
  const std::string log = scratch.path() + "/log", port = std::to_string(port_);
  std::vector<const char*> words = {"../cohort_deps_valkey/valkey-server"};
  words.insert(words.end(), {"--bind", "127.0.0.1", "--port", port.c_str(), "--save", ""});
  words.insert(words.end(), {"--requirepass", kPassword, "--logfile", log.c_str()});
  for (const std::string& flag : flags_) words.push_back(flag.c_str());
  words.push_back(nullptr);
  process_ = fork();
  if (process_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execv(words[0], const_cast<char**>(words.data()));
    _exit(127);
  }
  while (Contents(log).find("Ready to accept") == std::string::npos) {
    if (waitpid(process_, nullptr, WNOHANG) != 0) {
      process_ = 0;
      return false;
    }
    usleep(5000);
  }
  return true;
}

void Valkey::Kill() {
  if (process_ <= 0) return;
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
  process_ = 0;
}

std::string Valkey::Address(const std::string& secret) const {
  return "redis://" + secret + "127.0.0.1:" + std::to_string(port_);
}

std::vector<std::string> Valkey::Ask(std::vector<const char*> command) const {
  redisContext* const connection = redisConnect("127.0.0.1", port_);
  freeReplyObject(redisCommand(connection, "AUTH %s", kPassword));
  auto* const reply = static_cast<redisReply*>(
      redisCommandArgv(connection, command.size(), command.data(), nullptr));
  redisFree(connection);
  if (reply == nullptr) throw std::runtime_error("valkey-server does not answer");
  std::vector<std::string> texts;
  if (reply->type == REDIS_REPLY_INTEGER) texts.push_back(std::to_string(reply->integer));
  if (reply->str != nullptr) texts.emplace_back(reply->str, reply->len);
  for (size_t i = 0; i < reply->elements; ++i) texts.emplace_back(reply->element[i]->str);
  freeReplyObject(reply);
  return texts;
}

std::map<std::string, std::string> Valkey::Keys() {
  std::map<std::string, std::string> keys;
  for (const std::string& key : Ask({"KEYS", "*"})) {
    for (const std::string& value : Ask({"GET", key.c_str()})) keys[key] = value;
  }
  return keys;
}

}  // namespace cohort::test
