#include "tests/pg/store/backing.h"

#include <hiredis/hiredis.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/un.h>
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

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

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

// A store in another process; tests/python/store_relay.py gives the protocol.
class RelayedStore : public KeyValueStore {
 public:
  explicit RelayedStore(std::string_view socket) {
    socket.copy(address_.sun_path, sizeof address_.sun_path - 1);
  }

  absl::Status Set(const std::string& key, const std::string& value) override {
    return Call("set", key, value).status();
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    return Call("get", key);
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    const auto sum = Call("add", key, std::to_string(amount));
    if (!sum.ok()) return sum.status();
    return std::stoll(sum->value_or(""));
  }
  absl::Status Delete(const std::string& key) override { return Call("delete", key).status(); }

  absl::StatusOr<std::optional<std::string>> Call(const std::string& call, const std::string& key,
                                                  const std::string& value = "") const {
    const std::string request = call + '\0' + space_ + '\0' + key + '\0' + value;
    const int link = socket(AF_UNIX, SOCK_STREAM, 0);
    const absl::Cleanup closer = [link] { close(link); };
    if (connect(link, reinterpret_cast<const sockaddr*>(&address_), sizeof address_) != 0 ||
        send(link, request.data(), request.size(), MSG_NOSIGNAL) != std::ssize(request)) {
      return absl::ErrnoToStatus(errno, "the relay");
    }
    shutdown(link, SHUT_WR);
    std::string reply;
    char part[4096];
    for (ssize_t size; (size = read(link, part, sizeof part)) > 0;) reply.append(part, size);
    if (reply.empty()) return std::nullopt;
    if (reply[0] != '+') return absl::UnavailableError(reply);
    return reply.substr(1);
  }

 private:
  static inline int spaces = 0;
  const std::string space_ = std::to_string(++spaces);  // Each test has its own keys.
  sockaddr_un address_ = {.sun_family = AF_UNIX, .sun_path = {}};
};

class Relay : public Backing {
 public:
  explicit Relay(std::string_view socket) : store_(std::make_shared<RelayedStore>(socket)) {}

  std::shared_ptr<KeyValueStore> Open() override { return store_; }
  std::map<std::string, std::string> Keys() override {
    std::map<std::string, std::string> keys;
    const std::string names = store_->Call("keys", "")->value_or("");
    for (const std::string_view name : absl::StrSplit(names, '\0', absl::SkipEmpty())) {
      if (const auto value = *store_->Get(std::string(name))) keys.emplace(name, *value);
    }
    return keys;
  }

 private:
  const std::shared_ptr<RelayedStore> store_;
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
  std::string_view kind = absl::NullSafeStringView(std::getenv("COHORT_TEST_STORE"));
  if (kind.empty()) return std::make_unique<Memory>();
  if (kind == "folder") return std::make_unique<Folder>();
  if (absl::ConsumePrefix(&kind, "relay:")) return std::make_unique<Relay>(kind);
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
