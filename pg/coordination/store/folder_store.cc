// A store in a folder. It takes no lock, so a rank that is frozen or killed holds up no other.
//
// A value is a file, which is written under another name and then renamed. A counter is a folder
// with one empty file, whose name is the sum. Renaming that file is a compare-and-swap: it fails if
// another process has renamed it first.

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/mutex.h"
#include "base/status.h"
#include "pg/coordination/store/handshake.h"
#include "pg/coordination/store/stores.h"

namespace cohort::internal {
namespace {

// The folder may hold the user's own files too. No name without this is ever touched.
constexpr std::string_view kSuffix = ".cohort-key";
// Each failed swap is another process's success, unless the file system shows stale names.
constexpr int kMostSwaps = 100'000;
// Expired keys are looked for only in a folder that is at rest, and so not by every rank of a job.
constexpr absl::Duration kAtRest = absl::Seconds(10);

using Listing = std::unique_ptr<DIR, decltype([](DIR* folder) { closedir(folder); })>;

absl::Duration AgeOf(const struct stat& file) {
  return absl::Now() - absl::TimeFromTimespec(file.st_mtim);
}

// The next name in the folder, or null.
const char* NextName(DIR* folder) {
  while (const dirent* entry = readdir(folder)) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") return entry->d_name;
  }
  return nullptr;
}

// On NFS, a name that another machine has just removed is "stale".
bool IsGone(int error) { return error == ENOENT || error == ESTALE; }
bool IsOccupied(int error) { return error == ENOTEMPTY || error == EEXIST; }

bool IsPrivate(const struct stat& folder) {
  return S_ISDIR(folder.st_mode) && folder.st_uid == geteuid() &&
         (folder.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

class FolderStore final : public KeyValueStore {
 public:
  explicit FolderStore(std::string folder) : given_(std::move(folder)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    COHORT_ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    const std::string draft = DraftBeside(path);
    absl::Status status = WriteNew(draft, value);
    if (status.ok() && rename(draft.c_str(), path.c_str()) != 0) status = Failure("write in");
    if (!status.ok()) unlink(draft.c_str());
    return status;
  }

  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    COHORT_ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0 && IsGone(errno)) return std::nullopt;
    if (file < 0) return Failure("read");
    const absl::Cleanup close_file = [file] { close(file); };
    std::string value;
    char block[4096];
    while (true) {
      const ssize_t count = read(file, block, sizeof block);
      if (count == 0) return value;
      if (count > 0) {
        value.append(block, count);
      } else if (IsGone(errno)) {
        return std::nullopt;
      } else if (errno != EINTR) {
        return Failure("read");
      }
    }
  }

  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    COHORT_ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    for (int i = 0; i < kMostSwaps; ++i) {
      COHORT_ASSIGN_OR_RETURN(const std::optional<int64_t> sum, TryAdd(path, amount));
      if (sum) return *sum;
    }
    return Incoherent();
  }

  absl::Status Delete(const std::string& key) override {
    COHORT_ASSIGN_OR_RETURN(const std::string path, PathOf(key));
    return Remove(path);
  }

 private:
  // From errno.
  absl::Status Failure(const char* verb) const {
    const int error = errno;
    return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " the folder ", given_));
  }

  absl::Status Incoherent() const {
    return absl::UnavailableError(
        absl::StrCat("the file system of ", given_,
                     " keeps listing a file that is gone; use another folder, or Valkey"));
  }

  absl::StatusOr<std::string> PathOf(const std::string& key) {
    COHORT_ASSIGN_OR_RETURN(std::string path, Folder());
    for (const char letter : key) {
      if (absl::ascii_isalnum(letter) || letter == '.' || letter == '-' || letter == '_') {
        path += letter;
      } else if (letter == '/') {
        path += '+';
      } else {
        absl::StrAppend(&path, "%", absl::Hex(static_cast<uint8_t>(letter), absl::kZeroPad2));
      }
    }
    return path.append(kSuffix);
  }

  // No key's name has a tilde.
  static std::string DraftBeside(const std::string& path) {
    return absl::StrCat(path.substr(0, path.rfind('/')), "/~", RandomName(), kSuffix);
  }

  // Where the keys are, with a final slash. It is made at the first call.
  absl::StatusOr<std::string> Folder() {
    const MutexLock lock(mutex_);
    if (!folder_.empty()) return folder_;
    std::string folder = given_ + "/";
    struct stat found = {};
    for (size_t end = folder.find('/', 1); end != folder.npos; end = folder.find('/', end + 1)) {
      const std::string part = folder.substr(0, end);
      if (stat(part.c_str(), &found) == 0) continue;
      if (mkdir(part.c_str(), S_IRWXU) != 0 && errno != EEXIST) return Failure("make");
    }
    if (stat(folder.c_str(), &found) != 0) return Failure("open");
    if (!IsPrivate(found)) {
      absl::StrAppend(&folder, "cohort-", geteuid());
      if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) return Failure("write in");
      if (lstat(folder.c_str(), &found) != 0) return Failure("open");
      if (!IsPrivate(found)) {
        return absl::PermissionDeniedError(absl::StrCat(
            folder, " is not a folder that only this user can write; remove it, or use another"));
      }
      folder += '/';
    }
    if (AgeOf(found) > kAtRest) RemoveExpired(folder);
    return folder_ = folder;
  }

  void RemoveExpired(const std::string& folder) const {
    const Listing listing(opendir(folder.c_str()));
    while (const char* name = listing ? NextName(listing.get()) : nullptr) {
      const std::string path = folder + name;
      struct stat file = {};
      if (path.ends_with(kSuffix) && lstat(path.c_str(), &file) == 0 &&
          AgeOf(file) > kKeyLifetime) {
        Remove(path).IgnoreError();
      }
    }
  }

  absl::Status WriteNew(const std::string& path, std::string_view bytes) const {
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0) return Failure("write in");
    absl::Status status;
    while (status.ok() && !bytes.empty()) {
      const ssize_t count = write(file, bytes.data(), bytes.size());
      if (count >= 0) bytes.remove_prefix(count);
      if (count < 0 && errno != EINTR) status = Failure("write in");
    }
    // A network's file system may tell only now that it is full.
    if (close(file) != 0 && errno != EINTR) status.Update(Failure("write in"));
    return status;
  }

  // Nothing if another process got in between.
  absl::StatusOr<std::optional<int64_t>> TryAdd(const std::string& path, int64_t amount) const {
    const Listing counter(opendir(path.c_str()));
    if (counter == nullptr && !IsGone(errno)) return Failure("read");
    const char* const name = counter ? NextName(counter.get()) : nullptr;
    if (name == nullptr) {
      if (amount != 0) return TryStart(path, amount);
      // An empty one is half removed, which rmdir confirms.
      if (counter == nullptr || rmdir(path.c_str()) == 0 || IsGone(errno)) return 0;
      if (IsOccupied(errno)) return std::nullopt;
      return Failure("write in");
    }
    int64_t sum = 0;
    if (!absl::SimpleAtoi(name, &sum) || __builtin_add_overflow(sum, amount, &sum)) {
      return absl::DataLossError(absl::StrCat(path, " holds no number that can be added to"));
    }
    const int folder = dirfd(counter.get());
    if (amount == 0) {
      struct stat found = {};
      if (fstat(folder, &found) == 0 && AgeOf(found) > kRenewalPeriod) futimens(folder, nullptr);
      return sum;
    }
    if (renameat(folder, name, folder, absl::StrCat(sum).c_str()) == 0) return sum;
    if (IsGone(errno)) return std::nullopt;
    return Failure("write in");
  }

  // A folder can be renamed onto one that is missing or empty, but not onto a counter.
  absl::StatusOr<std::optional<int64_t>> TryStart(const std::string& path, int64_t amount) const {
    const std::string draft = DraftBeside(path);
    if (mkdir(draft.c_str(), S_IRWXU) != 0) return Failure("write in");
    absl::Cleanup discard = [&] { Remove(draft).IgnoreError(); };
    COHORT_RETURN_IF_ERROR(WriteNew(absl::StrCat(draft, "/", amount), ""));
    if (rename(draft.c_str(), path.c_str()) != 0) {
      if (IsOccupied(errno)) return std::nullopt;
      return Failure("write in");
    }
    std::move(discard).Cancel();
    return amount;
  }

  absl::Status Remove(const std::string& path) const {
    if (unlink(path.c_str()) == 0 || IsGone(errno)) return absl::OkStatus();
    if (errno != EISDIR) return Failure("write in");
    for (int i = 0; i < kMostSwaps; ++i) {
      const Listing counter(opendir(path.c_str()));
      if (counter == nullptr) return IsGone(errno) ? absl::OkStatus() : Failure("read");
      const char* const name = NextName(counter.get());
      if (name != nullptr && unlinkat(dirfd(counter.get()), name, 0) != 0) {
        if (IsGone(errno)) continue;
        return Failure("write in");
      }
      // If it is occupied again, a later Add has started it anew.
      if (rmdir(path.c_str()) == 0 || IsGone(errno) || IsOccupied(errno)) return absl::OkStatus();
      return Failure("write in");
    }
    return Incoherent();
  }

  const std::string given_;
  Mutex mutex_;
  std::string folder_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<KeyValueStore> NewFolderStore(std::string folder) {
  return std::make_shared<FolderStore>(std::move(folder));
}

}  // namespace cohort::internal
