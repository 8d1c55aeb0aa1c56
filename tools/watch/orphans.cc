#include "tools/watch/orphans.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace cohort::tools::watch {
namespace {

constexpr auto kGrace = std::chrono::seconds(3);
constexpr auto kPollPeriod = std::chrono::milliseconds(20);

// Those that have not been reaped, with their names.
std::map<pid_t, std::string> Children() {
  std::map<pid_t, std::string> children;
  pid_t reaped = 0;
  while ((reaped = waitpid(-1, nullptr, WNOHANG)) > 0) continue;
  if (reaped < 0) return children;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    pid_t pid = 0;
    std::string stat;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid) ||
        !std::getline(std::ifstream(entry.path() / "stat"), stat, '\0')) {
      continue;
    }
    const size_t name = stat.find('(') + 1;
    const size_t name_end = stat.rfind(')');  // The name may hold anything.
    char state = 0;
    pid_t parent = 0;
    std::istringstream(stat.substr(name_end + 1)) >> state >> parent;
    if (parent == getpid()) children[pid] = stat.substr(name, name_end - name);
  }
  return children;
}

}  // namespace

Orphans::Orphans() : inherited_(Children()) { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<std::string> Orphans::Survivors() const {
  const auto deadline = std::chrono::steady_clock::now() + kGrace;
  while (true) {
    std::vector<std::string> survivors;
    for (const auto& [pid, name] : Children()) {
      if (!inherited_.contains(pid)) survivors.push_back(absl::StrCat(name, " (pid ", pid, ")"));
    }
    if (survivors.empty() || std::chrono::steady_clock::now() > deadline) return survivors;
    std::this_thread::sleep_for(kPollPeriod);
  }
}

}  // namespace cohort::tools::watch
