// Keeps Python from going on with the result of a collective that was cut short.
//
// A thread that queued a collective may be waiting for the GPU in any of PyTorch's functions, and
// an abort lets that wait end as if all were well. So before the abort, each such thread is made to
// raise DistBackendError at its next step in Python.
#pragma once

#include <c10/util/thread_name.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "interpreter.h"

namespace cohort::pytorch {

// The threads that may have unfinished work on one group.
struct Callers {
  const cohort_group* group = nullptr;
  std::atomic<ThreadId> latest = 0;
  std::atomic<cohort_code> cut_short_by = COHORT_OK;
  std::set<ThreadId> all;  // Guarded by the alarm.
};

// One for the process, like the interpreter. A thread hears of a fault once.
class Alarm {
 public:
  // First called with the GIL. Never destroyed, since Cohort's threads may outlive the statics.
  static Alarm& Get() {
    static auto* const alarm = new Alarm();
    return *alarm;
  }

  void Add(Callers& callers) {
    const std::lock_guard lock(mutex_);
    groups_.insert(&callers);
  }

  void Remove(Callers& callers) {
    const std::lock_guard lock(mutex_);
    groups_.erase(&callers);
  }

  // This thread is about to queue work or to rely on it. `idle` says that earlier work is done.
  void Note(Callers& callers, bool idle) {
    const std::lock_guard lock(mutex_);
    if (idle) callers.all.clear();
    callers.latest = PyThread_get_thread_ident();
    callers.all.insert(callers.latest);
  }

  // Call it without the GIL, before the groups' kernels are stopped.
  void Raise(const cohort_error* cause, const cohort_group* const* groups, size_t count) {
    const std::string message =
        std::string(
            "cohort: a collective was cut short, so results since the last good step are "
            "wrong; destroy the process groups and make them again. ") +
        cohort_error_message(cause);
    {
      const std::lock_guard lock(mutex_);
      for (Callers* callers : groups_) {
        const auto same = [&](const cohort_group* it) {
          return cohort_group_equal(it, callers->group);
        };
        if (std::none_of(groups, groups + count, same)) continue;
        callers->cut_short_by = cohort_error_code(cause);
        callers->latest = 0;
        for (const ThreadId thread : std::exchange(callers->all, {}))
          owed_.emplace(thread, message);
      }
      if (owed_.empty()) return;
    }
    // This needs no GIL, so it also reaches a main thread that holds it while it waits for the GPU,
    // as torch.save does.
    Py_AddPendingCall(RaiseInMainThread, nullptr);
    const py::gil_scoped_acquire gil;
    RaiseInOtherThreads();
  }

  // The rest need the GIL.

  // This thread learns of the fault in another way, or has asked for the abort.
  // Autograd hands its threads' errors on to the caller. Cohort's own threads, in a callback, do
  // not.
  void Excuse() {
    const ThreadId caller = PyThread_get_thread_ident();
    if (Responsible(caller) != caller && c10::getThreadName().rfind("pt_autograd", 0) != 0) return;
    const ThreadId me = Responsible(caller);
    Forget([&](ThreadId thread) { return Responsible(thread) == me; });
    if (me != main_thread) PyThreadState_SetAsyncExc(me, nullptr);
  }

  void ExcuseAll() {
    Forget([](ThreadId) { return true; });
  }

  // Between these, which nest, this thread is not interrupted. The last Resume throws instead.
  void Hold() {
    const std::lock_guard lock(mutex_);
    held_.insert(PyThread_get_thread_ident());
  }

  void Resume() {
    const ThreadId me = PyThread_get_thread_ident();
    {
      const std::lock_guard lock(mutex_);
      held_.erase(held_.find(me));
    }
    if (SetError(me)) throw py::error_already_set();
  }

  bool HasOtherThan(const Callers& callers, ThreadId me) {
    const std::lock_guard lock(mutex_);
    return std::any_of(callers.all.begin(), callers.all.end(),
                       [&](ThreadId thread) { return Responsible(thread) != me; });
  }

 private:
  Alarm() = default;

  // The thread that will use what `thread` has queued: itself if Python started it and it is alive,
  // and else, as for autograd's threads, the main one. It runs no Python code, so keeps the GIL.
  ThreadId Responsible(ThreadId thread) const {
    PyObject* found = PyDict_GetItem(threads_.ptr(), py::int_(thread).ptr());
    return found != nullptr && !py::type::handle_of(found).is(foreign_thread_) ? thread
                                                                               : main_thread.load();
  }

  void Forget(c10::function_ref<bool(ThreadId)> chosen) {
    const std::lock_guard lock(mutex_);
    for (Callers* callers : groups_) {
      callers->latest = 0;
      for (auto it = callers->all.begin(); it != callers->all.end();) {
        it = chosen(*it) ? callers->all.erase(it) : std::next(it);
      }
    }
    for (auto it = owed_.begin(); it != owed_.end();) {
      it = chosen(it->first) ? owed_.erase(it) : std::next(it);
    }
  }

  // Takes what is owed to the chosen threads, unless they are held.
  std::map<ThreadId, std::string> Take(c10::function_ref<bool(ThreadId)> chosen) {
    const std::lock_guard lock(mutex_);
    std::map<ThreadId, std::string> taken;
    for (auto& [caller, message] : std::exchange(owed_, {})) {
      const ThreadId thread = Responsible(caller);
      (chosen(thread) && held_.count(thread) == 0 ? taken : owed_).emplace(thread, message);
    }
    return taken;
  }

  bool SetError(ThreadId me) {
    const auto taken = Take([&](ThreadId thread) { return thread == me; });
    if (!taken.empty()) PyErr_SetString(error_.ptr(), taken.begin()->second.c_str());
    return !taken.empty();
  }

  static int RaiseInMainThread(void*) { return Get().SetError(main_thread) ? -1 : 0; }

  // Python can send another thread only a class, so each message gets a subclass of its own.
  void RaiseInOtherThreads() {
    for (const auto& owed : Take([](ThreadId thread) { return thread != main_thread; })) {
      py::dict members;
      members["__str__"] = py::cpp_function([message = owed.second] { return message; });
      const auto kind = py::reinterpret_steal<py::object>(
          PyErr_NewException("torch.distributed.DistBackendError", error_.ptr(), members.ptr()));
      PyThreadState_SetAsyncExc(owed.first, kind ? kind.ptr() : error_.ptr());
    }
  }

  const py::object error_ = py::module_::import("torch.distributed").attr("DistBackendError");
  const py::object threads_ = py::module_::import("threading").attr("_active");
  const py::object foreign_thread_ = py::module_::import("threading").attr("_DummyThread");

  std::mutex mutex_;
  std::set<Callers*> groups_;
  std::map<ThreadId, std::string> owed_;
  std::multiset<ThreadId> held_;
};

}  // namespace cohort::pytorch
