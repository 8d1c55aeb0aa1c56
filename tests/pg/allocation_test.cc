// A program of its own, since it replaces operator new.
#include <dlfcn.h>
#include <execinfo.h>

#include <cstdlib>
#include <string_view>

#include "gpu/device.h"
#include "pg/mpi.h"
#include "pg/registry.h"
#include "tests/support/mpi_main.h"

namespace {

thread_local bool counting = false;
thread_local int allocations = 0;

bool InsideNvidia() {
  void* frames[32];
  for (int i = backtrace(frames, std::size(frames)) - 1; i >= 0; --i) {
    Dl_info info;
    if (dladdr(frames[i], &info) == 0) continue;
    const std::string_view file = info.dli_fname;
    if (file.ends_with("libnccl.so.2") || file.ends_with("libcuda.so.1")) return true;
  }
  return false;
}

}  // namespace

void* operator new(size_t bytes) {
  if (counting && !InsideNvidia()) ++allocations;
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace cohort::test {
namespace {

TEST(Allocation, ACollectiveMakesNone) {
  ASSERT_OK_AND_ASSIGN(const auto registry, Registry::Create(MpiBootstrap(MPI_COMM_WORLD)));
  ASSERT_OK_AND_ASSIGN(const Group world, registry->Default());
  ASSERT_OK_AND_ASSIGN(const auto device, gpu::Device::Open(registry->info().device));
  ASSERT_OK_AND_ASSIGN(const gpu::DeviceMemory memory, gpu::MakeDeviceMemory(device, 1024));
  std::byte* in = memory.get();
  std::byte* out = in + 512;

  counting = true;
  absl::Status status;
  for (int i = 0; i < 40; ++i) {
    status.Update(world.AllReduce(in, out, 1, kInt32, kSum));
    status.Update(world.AllGather(in, out, 1, kInt32));
    status.Update(world.AllToAll(in, out, 1, kInt32));
  }
  const int for_collectives = allocations;
  world.Broadcast(in, 1, kInt32, /*root=*/-1).IgnoreError();  // The control: an error's text.
  counting = false;
  EXPECT_OK(status);
  EXPECT_EQ(for_collectives, 0);
  EXPECT_GT(allocations, 0);
  EXPECT_OK(world.Barrier());
}

}  // namespace
}  // namespace cohort::test
