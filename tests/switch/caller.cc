// A library that the switch takes for NCCL, and that makes any call for a test.
#include <cstdint>
#include <cstdlib>

extern "C" {

int ncclGetVersion(int* version) {
  const char* const text = std::getenv("TEST_NCCL_VERSION");
  *version = text != nullptr ? std::strtol(text, nullptr, 10) : 22809;
  return 0;
}

using Word = uintptr_t;
int call(int (*function)(Word, Word, Word, Word, Word, Word), Word a, Word b, Word c, Word d,
         Word e, Word f) {
  const volatile int result = function(a, b, c, d, e, f);  // A tail call would hide the caller.
  return result;
}

}  // extern "C"
