// The Python object that has the registry, and so makes and releases a process group's groups.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <utility>

#include "interpreter.h"

// As PyTorch declares it, in a header that would double the time to compile.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace cohort::pytorch {

// See cohort.torch._world.Owner for the methods. Safe without the GIL.
class Owner {
 public:
  explicit Owner(py::object owner) : owner_(std::move(owner)) {}
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;

  ~Owner() {
    const py::handle owner = owner_.release();
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    owner.dec_ref();
    PyGILState_Release(state);
  }

  template <typename Result = void, typename... Arguments>
  Result Call(const char* method, const Arguments&... arguments) const {
    const py::gil_scoped_acquire gil;
    return owner_.attr(method)(arguments...).template cast<Result>();
  }

 private:
  py::object owner_;
};

}  // namespace cohort::pytorch
