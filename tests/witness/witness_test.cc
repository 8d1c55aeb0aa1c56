// What needs no GPU: the process's own counts, and the tally's arithmetic.

#include "witness/witness.h"

#include <cupti.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "tests/support/matchers.h"
#include "witness/driver_tally.h"

namespace cohort::witness {
namespace {

using test::Fails;

TEST(Witness, WhatItCannotSeeIsUnavailableAndNotZero) {
  for (const char* cupti : {"none", "/no/such/libcupti.so", "libm.so.6"}) {
    setenv("COHORT_CUPTI", cupti, 1);
    const Snapshot snapshot = Witness().Take();
    EXPECT_TRUE(Fails(snapshot[Resource::kMulticastBindings], {"UNAVAILABLE", "COHORT_CUPTI"}));
    EXPECT_TRUE(Fails(snapshot[Resource::kBindingsFreed], {"UNAVAILABLE"}));
    EXPECT_TRUE(Fails(snapshot[Resource::kGpuMemoryBytes], {"no GPU"}));
    EXPECT_OK(snapshot[Resource::kDescriptors]);
  }
}

TEST(Witness, CallsCuptiOnlyIfThereIsADriverThatSuitsIt) {
  constexpr const char* kPath = "tests/witness/libodd_driver.so";
  void* library = dlopen(kPath, RTLD_NOW);
  ASSERT_NE(library, nullptr) << dlerror();
  setenv("COHORT_CUPTI", kPath, 1);
  for (const auto& [version, why] : {std::pair(0, "no driver to watch"),
                                     {11080, "a driver for CUDA 11"},
                                     {13000, "cuptiSubscribe gave error 999"}}) {
    *static_cast<int*>(dlsym(library, "driver_version")) = version;
    EXPECT_TRUE(Fails(Witness().Take()[Resource::kMulticastBindings], {"UNAVAILABLE", why}));
  }
}

TEST(Witness, CountsWhatTheProcessHolds) {
  setenv("COHORT_CUPTI", "none", 1);
  const Witness witness;
  std::thread([] {}).join();  // TSan starts a thread of its own with the first.
  const Snapshot before = witness.Take();
  const auto added = [&](Resource resource) {
    return *witness.Take()[resource] - *before[resource];
  };

  const int file = memfd_create("segment", 0);
  ASSERT_EQ(ftruncate(file, 4096), 0);
  void* const first = mmap(nullptr, 4096, PROT_READ, MAP_SHARED, file, 0);
  void* const second = mmap(nullptr, 4096, PROT_READ, MAP_SHARED, file, 0);
  EXPECT_EQ(added(Resource::kDescriptors), 1);
  EXPECT_EQ(added(Resource::kSharedMemorySegments), 1);
  munmap(first, 4096);
  munmap(second, 4096);
  close(file);
  EXPECT_EQ(added(Resource::kDescriptors), 0);
  EXPECT_EQ(added(Resource::kSharedMemorySegments), 0);

  for (int round = 0; round < 50; ++round) {
    std::promise<void> stop;
    std::thread thread([&] { stop.get_future().wait(); });
    pthread_setname_np(thread.native_handle(), "a) Z\n(b");
    EXPECT_EQ(added(Resource::kThreads), 1);
    stop.set_value();
    thread.join();
    EXPECT_EQ(added(Resource::kThreads), 0);
  }

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  EXPECT_TRUE(Fails(before[Resource::kHeapBytes], {"sanitizer"}));
#else
  const std::vector<char> block(1 << 20);
  EXPECT_NEAR(added(Resource::kHeapBytes), block.size(), 64 << 10);
#endif
}

TEST(Witness, TellsMappingsFromStacksAndFromWhatMallocKeeps) {
  constexpr int64_t kMiB = 1 << 20;
  setenv("COHORT_CUPTI", "none", 1);
  const Witness witness;
  const Snapshot before = witness.Take();
  if (!before[Resource::kHeapBytes].ok()) GTEST_SKIP() << "a sanitizer has replaced malloc";
  const auto added = [&](Resource resource) {
    return *witness.Take()[resource] - *before[resource];
  };

  // Fills several heaps of another arena, and frees all but the last block, which pins them.
  std::vector<std::string> blocks;
  std::thread([&] { blocks.assign(3000, std::string(64 << 10, 'x')); }).join();
  EXPECT_GT(added(Resource::kHeapBytes), 180 * kMiB);
  EXPECT_EQ(added(Resource::kHostMappedBytes), 0);
  for (size_t i = 0; i + 1 < blocks.size(); ++i) std::string().swap(blocks[i]);
  EXPECT_LT(added(Resource::kHeapBytes), kMiB);
  EXPECT_GT(added(Resource::kHeapFreeBytes), 180 * kMiB);
  const std::vector<char> mapped_by_malloc(40 * kMiB);
  EXPECT_EQ(added(Resource::kHostMappedBytes), 0);

  for (const int sharing : {MAP_PRIVATE, MAP_SHARED}) {
    for (const int64_t bytes : {int64_t{getpagesize()}, 64 * kMiB}) {
      void* const pages = mmap(nullptr, bytes, PROT_READ, sharing | MAP_ANONYMOUS, -1, 0);
      EXPECT_EQ(added(Resource::kHostMappedBytes), bytes);
      munmap(pages, bytes);
    }
  }

  const int64_t stacks = added(Resource::kStackBytes);
  {
    std::vector<std::jthread> unjoined(10);
    for (std::jthread& thread : unjoined) thread = std::jthread([] {});
    EXPECT_GT(added(Resource::kStackBytes), stacks + 4 * kMiB);
  }
  EXPECT_EQ(added(Resource::kHostMappedBytes), 0);
}

class Tally : public testing::Test {
 protected:
  int64_t Count(Resource resource) const { return tally_.counts()[static_cast<size_t>(resource)]; }

  DriverTally tally_;
  CUmemGenericAllocationHandle memory_ = 1;
  CUmemGenericAllocationHandle object_ = 2;
  CUdeviceptr address_ = 0x1000;
};

#define CALL(name, ...)                                                           \
  do {                                                                            \
    const name##_params parameters = {__VA_ARGS__};                               \
    tally_.Record(CUPTI_DRIVER_TRACE_CBID_##name, &parameters, /*context=*/this); \
  } while (false)

TEST_F(Tally, IgnoresWhatItDidNotSeeMade) {
  CALL(cuMulticastUnbind, object_, 0, 0, 64);
  CALL(cuMemRetainAllocationHandle, &memory_, reinterpret_cast<void*>(address_));
  CALL(cuMemUnmap, address_, 64);
  CALL(cuMemAddressFree, address_, 64);
  CALL(cuMemRelease, memory_);
  CALL(cuMemFree_v2, address_);
  CALL(cuMemFreeHost, this);
  EXPECT_EQ(tally_.counts(), DriverCounts{});
}

TEST_F(Tally, MemoryLivesWhileItIsMappedOrRetained) {
  CALL(cuMemCreate, &memory_, 64, nullptr, 0);
  CALL(cuMemMap, address_, 64, 0, memory_, 0);
  CALL(cuMemRelease, memory_);
  EXPECT_EQ(Count(Resource::kAllocationBytes), 64);
  CALL(cuMemRetainAllocationHandle, &memory_, reinterpret_cast<void*>(address_ + 63));
  CALL(cuMemUnmap, address_, 64);
  EXPECT_EQ(Count(Resource::kAllocations), 1);
  CALL(cuMemRelease, memory_);
  EXPECT_EQ(tally_.counts(), DriverCounts{});
}

TEST_F(Tally, AnImportTurnsOutToBeAMulticastObjectWhoseBindingsEndWithIt) {
  CALL(cuMemImportFromShareableHandle, &object_, nullptr, CU_MEM_HANDLE_TYPE_FABRIC);
  CALL(cuMulticastAddDevice, object_, 0);
  EXPECT_EQ(Count(Resource::kAllocations), 0);
  EXPECT_EQ(Count(Resource::kMulticastObjects), 1);
  CALL(cuMulticastBindAddr, object_, 0, address_, 64, 0);
  CALL(cuMulticastBindMem, object_, 64, memory_, 0, 32, 0);
  CALL(cuMulticastUnbind, object_, 0, 0, 64);
  EXPECT_EQ(Count(Resource::kMulticastBoundBytes), 32);
  CALL(cuMemRelease, object_);
  EXPECT_EQ(Count(Resource::kMulticastBindings), 0);
  EXPECT_EQ(Count(Resource::kBindingsMade), 2);
  EXPECT_EQ(Count(Resource::kBindingsFreed), 2);
}

TEST_F(Tally, AnAddressMayBeReusedBeforeItsReleaseIsReported) {
  CALL(cuMemAlloc_v2, &address_, 10);
  CALL(cuMemAlloc_v2, &address_, 20);
  CALL(cuMemFree_v2, address_);
  EXPECT_EQ(Count(Resource::kDeviceAllocationBytes), 20);
  tally_.RecordEnd(nullptr);
  EXPECT_EQ(Count(Resource::kDeviceAllocations), 1);
  tally_.RecordEnd(this);
  EXPECT_EQ(tally_.counts(), DriverCounts{});
}

}  // namespace
}  // namespace cohort::witness
