// Waiting without keeping Python's signal handlers from running. They run on the main thread alone,
// and only when it asks.
#pragma once

#include <c10/util/FunctionRef.h>
#include <cohort/c_api.h>
#include <pybind11/pybind11.h>

#include <atomic>
#include <chrono>
#include <future>
#include <optional>
#include <system_error>

namespace cohort::pytorch {

namespace py = pybind11;

using ThreadId = decltype(PyThread_get_thread_ident());  // As threading.get_ident gives it.

inline std::atomic<ThreadId> main_thread = 0;

constexpr std::chrono::milliseconds kSignalPeriod(100);

inline bool OnMainThread() { return PyThread_get_thread_ident() == main_thread; }

// Throws what a handler raises.
inline void RunSignalHandlers() {
  if (!OnMainThread()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Makes a call on another thread while the main one serves signals, so a handler may use Cohort
// too. If one raises, and the call does not end in a moment, `stop` must end it.
inline cohort_error* Interruptibly(c10::function_ref<cohort_error*()> call,
                                   c10::function_ref<void()> stop) {
  if (!OnMainThread()) return call();
  std::optional<py::gil_scoped_release> without_gil;
  if (PyGILState_Check() != 0) without_gil.emplace();
  std::future<cohort_error*> result;
  try {
    double left = 0;
    const bool has_deadline = cohort_deadline_left(&left);
    result = std::async(std::launch::async, [=] {
      cohort_deadline* deadline = nullptr;
      if (has_deadline) cohort_error_free(cohort_deadline_begin(left, &deadline));
      cohort_error* error = call();
      cohort_deadline_end(deadline);
      return error;
    });
  } catch (const std::system_error&) {
    return call();  // No thread is to be had.
  }
  try {
    while (result.wait_for(kSignalPeriod) != std::future_status::ready) RunSignalHandlers();
  } catch (const py::error_already_set&) {
    if (result.wait_for(5 * kSignalPeriod) != std::future_status::ready) stop();
    cohort_error_free(result.get());
    throw;
  }
  return result.get();
}

}  // namespace cohort::pytorch
