// The extension that cohort.torch imports. C handles cross to and from Python as integers.
#include <pybind11/pybind11.h>

#include "backend.h"
#include "store.h"

// As PyTorch declares it, in a header that would double the time to compile.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace cohort::pytorch {
namespace {

namespace py = pybind11;

class PythonOwner : public Owner {
 public:
  explicit PythonOwner(py::object owner) : owner_(std::move(owner)) {}

  ~PythonOwner() override {
    const py::handle owner = owner_.release();
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    owner.dec_ref();
  }

  void Shutdown() override { Call("shutdown"); }
  void Abort() override { Call("abort"); }
  void Connect() override { Call("connect"); }

  void SetTimeout(std::chrono::milliseconds timeout) override {
    const py::gil_scoped_acquire gil;
    owner_.attr("set_timeout")(timeout.count() / 1e3);
  }

  const cohort_group* Pair(int peer) override {
    const py::gil_scoped_acquire gil;
    return reinterpret_cast<const cohort_group*>(owner_.attr("pair")(peer).cast<uintptr_t>());
  }

  c10::intrusive_ptr<c10d::Backend> Split(const std::vector<int>& ranks,
                                          std::chrono::milliseconds timeout) override {
    const py::gil_scoped_acquire gil;
    py::list list;
    for (const int rank : ranks) list.append(rank);
    return owner_.attr("split")(list, timeout.count() / 1e3).cast<c10::intrusive_ptr<Backend>>();
  }

 private:
  void Call(const char* method) {
    const py::gil_scoped_acquire gil;
    owner_.attr(method)();
  }

  py::object owner_;
};

// A negative device is the CPU.
c10::intrusive_ptr<Backend> MakeBackend(uintptr_t group, int device, bool high_priority,
                                        py::object owner) {
  return c10::make_intrusive<Backend>(
      std::make_shared<Channel>(
          reinterpret_cast<const cohort_group*>(group),
          device < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, device), high_priority),
      std::make_shared<PythonOwner>(std::move(owner)));
}

uintptr_t MakeBootstrap(c10::intrusive_ptr<c10d::Store> store, int rank, int size) {
  return reinterpret_cast<uintptr_t>(Store::Bootstrap(std::move(store), rank, size));
}

}  // namespace

PYBIND11_MODULE(cohort_torch, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  module.attr("torch_version") = COHORT_TORCH_VERSION;
  module.def("make_backend", MakeBackend);
  module.def("store_bootstrap", MakeBootstrap, without_gil);
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def("close", &Backend::Close, without_gil)
      // split_group copies these, and passes None on as "the same".
      .def_property_readonly("options", [](const Backend&) { return py::none(); })
      // Asked of the ranks that are not in a new group. Cohort needs nothing from them.
      .def("perform_nocolor_split", [](const Backend&, const py::object&) {});
}

}  // namespace cohort::pytorch
