#include "tools/common/command.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "tools/common/cli.h"
#include "tools/common/output.h"

namespace cohort::tools {

absl::StatusOr<Ending> RunCommand(std::string_view tool, std::vector<std::string> command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const std::string failure = absl::StrCat(tool, ": cannot run ", EscapeTerminal(command[0]));
  sigset_t awaited;
  sigset_t original;
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM}) {
    sigaddset(&awaited, signal);
  }
  sigprocmask(SIG_BLOCK, &awaited, &original);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);  // If ignored, the status would be lost.

  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start the program");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // The one signal that cannot be passed on.
    if (getppid() != parent) _exit(kExitFailure);
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &original, nullptr);
    execvp(arguments[0], arguments.data());
    const int error = errno;
    std::perror(failure.c_str());
    _exit(error == ENOENT ? 127 : 126);  // As a shell would.
  }
  std::signal(SIGPIPE, SIG_IGN);
  int status = 0;
  for (pid_t ended = 0; ended != child && ended >= 0;) {
    ended = waitpid(-1, &status, WNOHANG);
    if (ended != 0) continue;
    siginfo_t info = {};
    const int signal = sigwaitinfo(&awaited, &info);
    // A terminal sends its keys' signals to the program as well, and twice means "at once" to
    // mpirun.
    const bool from_keys = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
    if (signal > 0 && signal != SIGCHLD && !from_keys) kill(child, signal);
  }
  if (WIFSIGNALED(status)) return Ending{128 + WTERMSIG(status), WTERMSIG(status)};
  return Ending{WEXITSTATUS(status)};
}

void EndBy(int signal) {
  const rlimit no_core = {};
  setrlimit(RLIMIT_CORE, &no_core);
  prctl(PR_SET_DUMPABLE, 0);
  std::signal(signal, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(signal);
}

absl::StatusOr<std::string> FindBesideTool(std::string_view file) {
  std::error_code error;
  const std::filesystem::path tool = std::filesystem::canonical("/proc/self/exe", error);
  const std::string folder = tool.parent_path() / "";
  for (const char* place : {"", "../lib/"}) {
    std::string path = std::filesystem::canonical(absl::StrCat(folder, place, file), error);
    if (!error) return path;
  }
  return absl::NotFoundError(absl::StrCat("cannot find ", file, " in ", folder, " or ", folder,
                                          "../lib; copy it along with ", tool.filename().string()));
}

}  // namespace cohort::tools
