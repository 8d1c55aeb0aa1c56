#include "pg/lifecycle/herald.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/deadline.h"
#include "base/status.h"

namespace cohort::internal {
namespace {

// So that a reader never finds half a file.
absl::Status Replace(const std::string& path, const std::string& text) {
  const std::string draft = absl::StrCat(path, ".", gettid(), ".part");
  std::ofstream file(draft, std::ios::binary);
  file << text;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return absl::OkStatus();
  absl::Status failure = absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path));
  std::remove(draft.c_str());
  return failure;
}

}  // namespace

absl::Status Herald::MakeFolder(const std::string& folder) {
  std::error_code error;
  if (!folder.empty()) std::filesystem::create_directories(folder, error);
  if (!error) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the folder for dumps, \"", folder, "\", cannot be made: ", error.message(),
                   "; change the option dump_folder, or COHORT_DUMP_FOLDER"));
}

Herald::Herald(const Options& options)
    : hook_(std::make_shared<Hook>(options.on_event)), folder_(options.dump_folder) {}

void Herald::Hook::Tell(const Event& event) const {
  if (call == nullptr || closed) return;
  CatchingExceptions([&] {
    call(event);
    return absl::OkStatus();
  }).IgnoreError();
}

std::shared_ptr<Work> Herald::Start(std::string what, std::function<absl::Status()> task) {
  Sweep();
  const MutexLock lock(mutex_);
  return works_.emplace_back(pool_.Start(std::move(what), std::move(task)));
}

void Herald::TellSoon(Event event) {
  if (!tells()) return;
  Start("calling on_event", [hook = hook_, event = std::move(event)] {
    hook->Tell(event);
    return absl::OkStatus();
  });
}

void Herald::WriteDump(int rank, std::string dump) {
  const std::string path = absl::StrCat(folder_, "/dump.", rank, ".json");
  Start("writing a dump", [hook = hook_, path, dump = std::move(dump)] {
    absl::Status status = Replace(path, dump);
    if (!status.ok()) hook->Tell({.time = absl::Now(), .name = "dump", .cause = status});
    return status;
  })->Wait(Now() + timing::kWorkWindsUp);
}

void Herald::Sweep() {
  const MutexLock lock(mutex_);
  std::erase_if(works_, std::mem_fn(&Work::done));
}

void Herald::Close(Instant until) {
  mutex_.lock();
  const std::vector<std::shared_ptr<Work>> works = std::exchange(works_, {});
  mutex_.unlock();
  for (const auto& work : works) {
    if (!work->is_this_thread()) work->Wait(until);
  }
  hook_->closed = true;
}

}  // namespace cohort::internal
