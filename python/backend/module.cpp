// The extension that cohort.torch imports. C handles cross to and from Python as integers.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>

#include "allocator.h"
#include "backend.h"
#include "store.h"

namespace cohort::pytorch {
namespace {

// A negative device is the CPU. See Source for the last two.
c10::intrusive_ptr<Backend> MakeBackend(uintptr_t group, int device, bool high_priority,
                                        bool any_thread, py::object python_owner,
                                        uintptr_t registry, std::vector<int> ranks) {
  // Each time, since a fork may have changed it.
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<ThreadId>();
  const auto owner = std::make_shared<Owner>(std::move(python_owner));
  const Channel::Settings settings = {
      device < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, device), high_priority,
      any_thread};
  static int64_t made = 0;
  return c10::make_intrusive<Backend>(
      std::make_shared<Channel>(reinterpret_cast<const cohort_group*>(group), settings, owner),
      owner, Source{registry, std::move(ranks), device >= 0, made++});
}

uintptr_t MakeBootstrap(c10::intrusive_ptr<c10d::Store> store, int rank, int size) {
  return reinterpret_cast<uintptr_t>(Store::Bootstrap(std::move(store), rank, size));
}

// A registry's before_abort. It raises the alarm, which cannot wait for the GIL, and then calls
// the one in Python. Beside those it notes how far the GPU has come, which must not delay them.
using BeforeAbortFunction = decltype(cohort_options::before_abort);
std::atomic<BeforeAbortFunction> python_before_abort = nullptr;

void BeforeAbort(void* context, const cohort_error* cause, const cohort_group* const* groups,
                 size_t count) {
  const auto settled = std::async(std::launch::async | std::launch::deferred, [=] {
    if (count > 0) Recorder::Get().Settle(reinterpret_cast<uintptr_t>(context));
  });
  Alarm::Get().Raise(cause, groups, count);
  python_before_abort.load()(context, cause, groups, count);
  settled.wait();
}

uintptr_t AlarmBefore(uintptr_t then) {
  python_before_abort = reinterpret_cast<BeforeAbortFunction>(then);
  return reinterpret_cast<uintptr_t>(&BeforeAbort);
}

}  // namespace

PYBIND11_MODULE(cohort_torch, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  Alarm::Get();
  module.attr("torch_version") = COHORT_TORCH_VERSION;
  module.attr("interface") = 3;  // As in cohort.torch._extension.
  module.attr("nccl_allocator") = py::make_tuple(reinterpret_cast<uintptr_t>(&AllocateWithNccl),
                                                 reinterpret_cast<uintptr_t>(&FreeWithNccl));
  module.def("make_backend", MakeBackend);
  module.def("store_bootstrap", MakeBootstrap, without_gil);
  module.def("stop_polling", [] { Poller::Get().Stop(); }, without_gil);
  module.def("alarm_before", AlarmBefore);
  module.def("excuse_this_thread", [] { Alarm::Get().Excuse(); });
  module.def("excuse_all_threads", [] { Alarm::Get().ExcuseAll(); });
  module.def("hold_alarm", [] { Alarm::Get().Hold(); });
  module.def("resume_alarm", [] { Alarm::Get().Resume(); });
  module.def("set_record_capacity", [](size_t entries) { Recorder::Get().set_capacity(entries); });
  module.def("clear_record", [] { Recorder::Get().Clear(); }, without_gil);
  module.def("recorded", [](bool with_stacks) { return Recorder::Get().Entries(with_stacks); });
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def("close", &Backend::Close, without_gil)
      .def("blocks", &Backend::Blocks)
      .def("note_caller", &Backend::NoteCaller)
      .def("note_timeout", &Backend::NoteTimeout)
      .def("_set_default_timeout", &Backend::setTimeout)
      .def("_add_ephemeral_timeout", &Backend::addEphemeralTimeout)
      // split_group copies these, and passes None on as "the same".
      .def_property_readonly("options", [](const Backend&) { return py::none(); })
      // Asked of the ranks that are not in a new group. Cohort needs nothing from them.
      .def("perform_nocolor_split", [](const Backend&, const py::object&) {});
}

}  // namespace cohort::pytorch
