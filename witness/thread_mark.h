#pragma once

#include <array>
#include <cstdint>

namespace cohort::witness {

// Marks this thread while it lives, and for good every thread that this one starts meanwhile. NCCL
// does part of a call's work on new threads, which no thread-local value would reach, so the mark
// is the thread's name: Linux hands that on.
class ThreadMark {
 public:
  // Zero marks nothing, and costs nothing.
  explicit ThreadMark(uint32_t mark) {
    if (mark != 0) Set(mark);
  }
  ~ThreadMark() {
    if (marked_) Restore();
  }
  ThreadMark(const ThreadMark&) = delete;
  ThreadMark& operator=(const ThreadMark&) = delete;

  // Zero if this thread has none.
  static uint32_t Current();

 private:
  void Set(uint32_t mark);
  void Restore();

  bool marked_ = false;
  std::array<char, 16> name_;
};

}  // namespace cohort::witness
