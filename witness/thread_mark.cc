#include "witness/thread_mark.h"

#include <sys/prctl.h>

#include <charconv>
#include <string_view>

namespace cohort::witness {
namespace {

constexpr std::string_view kMarkPrefix = "cohort#";  // With eight hex digits, it fills a name.

}  // namespace

void ThreadMark::Set(uint32_t mark) {
  std::array<char, 16> name = {};
  std::to_chars(name.data() + kMarkPrefix.copy(name.data(), name.size()), &name.back(), mark, 16);
  marked_ = prctl(PR_GET_NAME, name_.data()) == 0 && prctl(PR_SET_NAME, name.data()) == 0;
}

void ThreadMark::Restore() { prctl(PR_SET_NAME, name_.data()); }

uint32_t ThreadMark::Current() {
  std::array<char, 16> name = {};
  prctl(PR_GET_NAME, name.data());
  uint32_t mark = 0;
  if (std::string_view(name.data()).starts_with(kMarkPrefix)) {
    std::from_chars(name.data() + kMarkPrefix.size(), &name.back(), mark, 16);
  }
  return mark;
}

}  // namespace cohort::witness
