// PyTorch's sides. Each lives in a child process that waits for orders, so it takes turns with the
// other sides and pays for loading PyTorch once.

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tools/bench/sides.h"
#include "tools/common/output.h"

namespace cohort::tools {

extern const char kPyTorchChild[];  // The text of pytorch_child.py.

namespace {

constexpr int kChildDescriptor = 3;

// Every group of every kind.
Json KindsOf(const internal::Layout& layout) {
  Json kinds;
  for (const std::string& kind : layout.kinds()) {
    std::vector<std::vector<int>> groups = layout.AllGroups(kind);
    std::ranges::for_each(groups, std::ranges::sort);
    kinds.push_back(groups);
  }
  return kinds;
}

class PyTorchSide : public Side {
 public:
  PyTorchSide(const Rig& rig, PyTorchWay way) : rig_(rig), way_(way), spawned_(Spawn()) {}
  ~PyTorchSide() override { End(); }

  absl::Status Start(const std::shared_ptr<Side>& self) override {
    std::array<char, 256> name = {};
    gethostname(name.data(), name.size() - 1);
    const Json host = Shared(rig_.one_machine ? "127.0.0.1" : name.data());
    const auto prepare = [this, self, host]() -> absl::Status {
      COHORT_RETURN_IF_ERROR(spawned_);
      COHORT_ASSIGN_OR_RETURN(versions_,
                              Ask("prepare", rig_.rank, rig_.size, rig_.device->ordinal(),
                                  absl::ToDoubleSeconds(Patience()), way_ == PyTorchWay::kSplit));
      if (rig_.rank != 0) return absl::OkStatus();
      COHORT_ASSIGN_OR_RETURN(port_, Ask("listen", host));
      return absl::OkStatus();
    };
    COHORT_RETURN_IF_ERROR(rig_.Run(prepare));
    const Json port = Shared(std::strtol(port_.c_str(), nullptr, 10));
    return rig_.Run([this, self, host, port] {
      return Ask("connect", host, port, KindsOf(rig_.layout)).status();
    });
  }

  absl::Status Create() override { return Ask("create").status(); }
  absl::Status Use() override { return Ask("use", way_ == PyTorchWay::kAsync).status(); }
  absl::Status Destroy() override { return Ask("destroy").status(); }
  absl::Status Stop() override { return Ask("stop").status(); }

  pid_t pid() const override { return pid_; }

  std::string Describe() const override {
    if (way_ == PyTorchWay::kSplit) {
      return versions_ + ", with device_id and split_group, and without the groups of one member";
    }
    return versions_ + ", with new_group" + (way_ == PyTorchWay::kAsync ? " and async_op" : "");
  }

 private:
  Json Shared(const Json& value) const {
    const Fuse fuse = MeetingFuse(rig_.options);
    return *rig_.lockstep.FromFirstRank(value);
  }

  absl::Duration Patience() const { return std::min(rig_.options.deadline, absl::Hours(24)); }

  absl::Status Spawn() {
    std::array<int, 2> ends = {};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      return absl::ErrnoToStatus(errno, "socketpair");
    }
    socket_ = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], kChildDescriptor);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    std::array<std::string, 3> words = {rig_.options.python, "-c", kPyTorchChild};
    const std::array<char*, 4> argv = {words[0].data(), words[1].data(), words[2].data(), nullptr};
    const int error = posix_spawnp(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (error == 0) return absl::OkStatus();
    pid_ = -1;
    return absl::UnimplementedError(
        absl::StrCat("cannot run ", words[0], ": ", std::strerror(error), "; see --python"));
  }

  void End() {
    if (socket_ >= 0) close(std::exchange(socket_, -1));
    if (pid_ < 0) return;
    kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, -1), nullptr, 0);
  }

  // A child that fails is ended, so that it takes nothing from the sides that go on.
  template <typename... Arguments>
  absl::StatusOr<std::string> Ask(const char* method, const Arguments&... arguments) {
    absl::StatusOr<std::string> answer =
        Exchange(JsonText(Json::array({method, arguments...}), -1));
    if (!answer.ok()) End();
    return answer;
  }

  absl::StatusOr<std::string> Exchange(std::string_view request) const {
    absl::Status gone = absl::UnavailableError("the Python process has ended");
    while (!request.empty()) {
      const ssize_t sent = send(socket_, request.data(), request.size(), MSG_NOSIGNAL);
      if (sent < 0 && errno != EINTR) return gone;
      request.remove_prefix(std::max<ssize_t>(sent, 0));
    }
    std::string line;
    for (const internal::Instant limit = internal::Now() + Patience(); !line.ends_with('\n');) {
      const int64_t left = absl::ToInt64Milliseconds(limit - internal::Now());
      if (left <= 0) return absl::DeadlineExceededError("PyTorch did not answer; see --deadline");
      pollfd readable = {socket_, POLLIN, 0};
      if (poll(&readable, 1, static_cast<int>(left)) <= 0) continue;
      std::array<char, 4096> buffer;
      const ssize_t count = read(socket_, buffer.data(), buffer.size());
      if (count <= 0) return gone;
      line.append(buffer.data(), count);
    }
    std::string_view text = absl::StripSuffix(line, "\n");
    if (absl::ConsumePrefix(&text, "ok ")) return std::string(text);
    if (absl::ConsumePrefix(&text, "wrong ")) return absl::DataLossError(text);
    if (absl::ConsumePrefix(&text, "skip ")) {
      return absl::UnimplementedError(absl::StrCat(rig_.options.python, ": ", text));
    }
    return absl::InternalError(absl::StripPrefix(text, "error "));
  }

  const Rig& rig_;
  const PyTorchWay way_;
  int socket_ = -1;
  pid_t pid_ = -1;
  const absl::Status spawned_;
  std::string versions_;
  std::string port_;
};

}  // namespace

std::shared_ptr<Side> NewPyTorchSide(const Rig& rig, PyTorchWay way) {
  return std::make_shared<PyTorchSide>(rig, way);
}

}  // namespace cohort::tools
