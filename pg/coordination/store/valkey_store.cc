// A store on a Valkey or Redis server, over one connection.

#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/mutex.h"
#include "base/status.h"
#include "pg/coordination/store/stores.h"

namespace cohort::internal {
namespace {

// No deadline waits for these. They bound how long a thread is left behind in a call.
constexpr absl::Duration kLongestConnect = absl::Seconds(30);
constexpr absl::Duration kLongestAnswer = absl::Minutes(2);

using Command = std::vector<std::string_view>;
using Connection =
    std::unique_ptr<redisContext, decltype([](redisContext* context) { redisFree(context); })>;
using Reply =
    std::unique_ptr<redisReply, decltype([](redisReply* reply) { freeReplyObject(reply); })>;

std::string_view TextOf(const redisReply& reply) { return {reply.str, reply.len}; }

class ValkeyStore final : public KeyValueStore {
 public:
  explicit ValkeyStore(ValkeyAddress address) : address_(std::move(address)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return Call({{"SET", key, value, "EX", lifetime_}}, REDIS_REPLY_STATUS).status();
  }

  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    COHORT_ASSIGN_OR_RETURN(const Reply reply, Call({{"GET", key}}, REDIS_REPLY_STRING));
    if (reply->type == REDIS_REPLY_NIL) return std::nullopt;
    return std::string(TextOf(*reply));
  }

  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    const std::string number = absl::StrCat(amount);
    COHORT_ASSIGN_OR_RETURN(
        const Reply reply,
        Call({{"INCRBY", key, number}, {"EXPIRE", key, lifetime_}}, REDIS_REPLY_INTEGER));
    return reply->integer;
  }

  absl::Status Delete(const std::string& key) override {
    return Call({{"DEL", key}}, REDIS_REPLY_INTEGER).status();
  }

 private:
  std::string Server() const {
    const bool brackets = absl::StrContains(address_.host, ':');
    return absl::StrCat("the Valkey or Redis server at ", brackets ? "[" : "", address_.host,
                        brackets ? "]" : "", ":", address_.port);
  }

  // Sends the commands in one round trip, and gives the first's reply. None is ever sent twice.
  absl::StatusOr<Reply> Call(const std::vector<Command>& commands, int type) {
    const MutexLock lock(mutex_);
    if (!Connected()) {
      const absl::Status status = Connect();
      if (!status.ok()) connection_ = nullptr;
      COHORT_RETURN_IF_ERROR(status);
    }
    COHORT_ASSIGN_OR_RETURN(std::vector<Reply> replies, Exchange(commands));
    for (const Reply& reply : replies) COHORT_RETURN_IF_ERROR(Refusal(*reply));
    const int got = replies[0]->type;
    if (got == type || (got == REDIS_REPLY_NIL && type == REDIS_REPLY_STRING)) {
      return std::move(replies[0]);
    }
    return absl::DataLossError(
        absl::StrCat(Server(), " gave an answer of the wrong kind to ", commands[0][0]));
  }

  // Between calls there is nothing to read, unless the server has closed an idle connection.
  bool Connected() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (connection_ == nullptr || process_ != getpid()) return false;
    pollfd waiting = {.fd = connection_->fd, .events = POLLIN, .revents = 0};
    return poll(&waiting, 1, 0) <= 0;
  }

  absl::Status Connect() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    process_ = getpid();
    connection_.reset(redisConnectWithTimeout(address_.host.c_str(), address_.port,
                                              absl::ToTimeval(kLongestConnect)));
    if (connection_ == nullptr) return absl::ResourceExhaustedError("out of host memory");
    if (connection_->err != 0 ||
        redisSetTimeout(connection_.get(), absl::ToTimeval(kLongestAnswer)) != REDIS_OK) {
      return absl::UnavailableError(absl::StrCat("cannot reach ", Server(), ": ",
                                                 connection_->errstr,
                                                 "; check the address, and that it is running"));
    }
    fcntl(connection_->fd, F_SETFD, FD_CLOEXEC);
    redisEnableKeepAlive(connection_.get());  // Or a firewall may forget an idle connection.
    COHORT_RETURN_IF_ERROR(LogIn());
    if (address_.database != 0) {
      COHORT_ASSIGN_OR_RETURN(const auto replies,
                              Exchange({{"SELECT", absl::StrCat(address_.database)}}));
      COHORT_RETURN_IF_ERROR(Refusal(*replies[0]));
    }
    return CheckSameRun();
  }

  absl::Status LogIn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (address_.password.empty()) return absl::OkStatus();
    Command command = {"AUTH", address_.password};
    if (!address_.user.empty()) command.insert(command.begin() + 1, address_.user);
    COHORT_ASSIGN_OR_RETURN(const auto replies, Exchange({command}));
    if (replies[0]->type != REDIS_REPLY_ERROR) return absl::OkStatus();
    // The server's own words may quote the password.
    return absl::PermissionDeniedError(absl::StrCat(
        Server(), " refused the user or the password, or takes none; check the store's address"));
  }

  // A server that starts again has lost its keys, or has older ones from its disk.
  absl::Status CheckSameRun() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    COHORT_ASSIGN_OR_RETURN(const auto replies, Exchange({{"INFO", "server"}}));
    if (replies[0]->type != REDIS_REPLY_STRING) return absl::OkStatus();  // It may be forbidden.
    for (const std::string_view line : absl::StrSplit(TextOf(*replies[0]), '\n')) {
      if (!line.starts_with("run_id:")) continue;
      if (run_.empty()) run_ = line;
      if (run_ == line) break;
      return absl::DataLossError(absl::StrCat(
          Server(), " has restarted, and lost what the ranks had sent; make a new registry"));
    }
    return absl::OkStatus();
  }

  absl::Status Refusal(const redisReply& reply) const {
    if (reply.type != REDIS_REPLY_ERROR) return absl::OkStatus();
    const std::string_view text = TextOf(reply);
    if (text.starts_with("NOAUTH")) {
      return absl::PermissionDeniedError(
          absl::StrCat(Server(), " needs a password; give it as redis://:PASSWORD@HOST:PORT"));
    }
    if (text.starts_with("MOVED")) {
      return absl::FailedPreconditionError(
          absl::StrCat(Server(), " is part of a cluster; use a server that stands alone"));
    }
    return absl::Status(text.starts_with("OOM") ? absl::StatusCode::kResourceExhausted
                                                : absl::StatusCode::kUnavailable,
                        absl::StrCat(Server(), " refused: ", text));
  }

  absl::StatusOr<std::vector<Reply>> Exchange(const std::vector<Command>& commands)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    COHORT_ASSIGN_OR_RETURN(const std::string request, Format(commands));
    // hiredis's own write would end the process with SIGPIPE if the server had gone.
    for (std::string_view rest = request; !rest.empty();) {
      const ssize_t count = send(connection_->fd, rest.data(), rest.size(), MSG_NOSIGNAL);
      if (count >= 0) rest.remove_prefix(count);
      if (count < 0 && errno != EINTR) return Lost(std::strerror(errno));
    }
    std::vector<Reply> replies;
    while (replies.size() < commands.size()) {
      void* reply = nullptr;
      if (redisGetReply(connection_.get(), &reply) != REDIS_OK) {
        const bool late = connection_->err == REDIS_ERR_IO && errno == EAGAIN;
        return Lost(late ? "no answer came" : connection_->errstr);
      }
      replies.emplace_back(static_cast<redisReply*>(reply));
    }
    return replies;
  }

  static absl::StatusOr<std::string> Format(const std::vector<Command>& commands) {
    std::string request;
    for (const Command& command : commands) {
      std::vector<const char*> words;
      std::vector<size_t> sizes;
      for (const std::string_view word : command) {
        words.push_back(word.data());  // NOLINT(bugprone-suspicious-stringview-data-usage)
        sizes.push_back(word.size());
      }
      char* bytes = nullptr;
      const int64_t size = redisFormatCommandArgv(&bytes, words.size(), words.data(), sizes.data());
      if (size < 0) return absl::ResourceExhaustedError("out of host memory");
      request.append(bytes, size);
      redisFreeCommand(bytes);
    }
    return request;
  }

  absl::Status Lost(std::string_view cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const absl::Status status = absl::UnavailableError(absl::StrCat(
        "lost ", Server(), ": ", cause, "; check the address, and that it is running"));
    connection_ = nullptr;
    return status;
  }

  const ValkeyAddress address_;
  const std::string lifetime_ = absl::StrCat(absl::ToInt64Seconds(kKeyLifetime));
  Mutex mutex_;
  Connection connection_ ABSL_GUARDED_BY(mutex_);
  pid_t process_ ABSL_GUARDED_BY(mutex_) = 0;  // A forked child needs a connection of its own.
  std::string run_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<KeyValueStore> NewValkeyStore(ValkeyAddress address) {
  return std::make_shared<ValkeyStore>(std::move(address));
}

}  // namespace cohort::internal
