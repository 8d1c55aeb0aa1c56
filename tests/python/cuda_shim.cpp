// Gives PyTorch for the CPU the simulator's streams and events. See cuda_shim.py.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

namespace {

template <typename... Arguments>
int Try(const char* name, Arguments... arguments) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <typename... Arguments>
void Call(const char* name, Arguments... arguments) {
  const int result = Try(name, arguments...);
  TORCH_CHECK(result == 0, name, " gave ", result);
}

c10::DeviceIndex device = 0;
thread_local c10::StreamId current = 0;  // A stream's id is its handle.

class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 8; }
  c10::Device getDevice() const override { return {c10::kCUDA, device}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return Of(current); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return Of(std::exchange(current, stream.id()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    c10::StreamId made = 0;
    Enter();
    Call("cuStreamCreateWithPriority", &made, /*non-blocking*/ 1, 0);
    return Of(made);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    Enter();
    if (*event == nullptr) Call("cuEventCreate", event, 0);
    Call("cuEventRecord", *event, stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    Enter();
    Call("cuStreamWaitEvent", stream.id(), event, 0);
  }
  bool queryEvent(void* event) const override {
    constexpr int kNotReady = 600;
    const int result = Try("cuEventQuery", event);
    TORCH_CHECK(result == 0 || result == kNotReady, "cuEventQuery gave ", result);
    return result == 0;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    Try("cuEventDestroy_v2", event);
  }

 private:
  c10::Stream Of(c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), id);
  }

  static void Enter() {
    static void* const context = [] {
      void* retained = nullptr;
      Call("cuDevicePrimaryCtxRetain", &retained, int{device});
      return retained;
    }();
    Call("cuCtxSetCurrent", context);
  }
};

}  // namespace

extern "C" void shim_install(int index) {
  device = static_cast<c10::DeviceIndex>(index);
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard());
}

extern "C" void shim_set_stream(c10::StreamId stream) { current = stream; }

extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t, c10::StreamId* stream) {
  *stream = current;
  return 0;
}
