#pragma once

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <map>
#include <string>
#include <system_error>

namespace cohort::test {

// Where the ranks compare notes: a shared file, which owes nothing to the code under test and goes
// on working when a rank dies. All ranks must have opened it before the first exchange.
class Board {
 public:
  static constexpr int kMostRanks = 16;

  Board(const std::string& path, int rank, int size)
      : rank_(rank), size_(size), file_(open(path.c_str(), O_RDWR | O_CREAT, 0600)) {
    flock alive = LockOf(rank);
    void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
    if (memory == MAP_FAILED || ftruncate(file_, sizeof(Shared)) != 0 ||
        fcntl(file_, F_SETLK, &alive) != 0) {
      throw std::system_error(errno, std::generic_category(), path);
    }
    shared_ = static_cast<Shared*>(memory);
  }

  // Every rank's note, but for those that died before posting one. Long notes are cut.
  std::map<int, std::string> Exchange(const std::string& note) {
    const uint64_t round = shared_->seats[rank_].round + 1;
    char* mine = shared_->seats[rank_].notes[round % 2];
    mine[note.copy(mine, kNoteBytes - 1)] = '\0';
    shared_->seats[rank_].round = round;
    ++shared_->changes;
    syscall(SYS_futex, &shared_->changes, FUTEX_WAKE, INT_MAX);

    std::map<int, std::string> notes;
    for (int rank = 0; rank < size_; ++rank) {
      const Seat& seat = shared_->seats[rank];
      for (uint32_t seen = shared_->changes; seat.round < round && Alive(rank);
           seen = shared_->changes) {
        const timespec pause{.tv_sec = 0, .tv_nsec = 50'000'000};
        syscall(SYS_futex, &shared_->changes, FUTEX_WAIT, seen, &pause);
      }
      if (seat.round >= round) notes[rank] = seat.notes[round % 2];
    }
    return notes;
  }

 private:
  static constexpr size_t kNoteBytes = 8192;

  struct Seat {
    std::atomic<uint64_t> round;
    char notes[2][kNoteBytes];  // A rank is at most one round ahead of any reader.
  };
  struct Shared {
    std::atomic<uint32_t> changes;
    Seat seats[kMostRanks];
  };

  static flock LockOf(int rank) {
    return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1, .l_pid = 0};
  }

  bool Alive(int rank) const {
    flock lock = LockOf(rank);
    return fcntl(file_, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  }

  const int rank_;
  const int size_;
  const int file_;
  Shared* shared_ = nullptr;
};

}  // namespace cohort::test
