// The cost of many groups, in counts that no load can change: bytes allocated, and bytes held.
#include <malloc.h>

#include <atomic>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "tests/pg/in_memory.h"
#include "tests/support/matchers.h"

namespace {

std::atomic<int64_t> bytes_allocated = 0;
std::atomic<int64_t> bytes_held = 0;

}  // namespace

void* operator new(size_t bytes) {
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  bytes_allocated += static_cast<int64_t>(bytes);
  bytes_held += static_cast<int64_t>(malloc_usable_size(memory));
  return memory;
}

void operator delete(void* memory) noexcept {
  bytes_held -= static_cast<int64_t>(malloc_usable_size(memory));
  std::free(memory);
}

void operator delete(void* memory, size_t) noexcept { operator delete(memory); }

namespace cohort::test {
namespace {

constexpr int kFew = 100;
constexpr int kMany = 10 * kFew;

using Workload = std::function<void(Registry&, int groups)>;

// With one rank, a wait allocates nothing. Asking for the handle makes the communicator.
Group Make(Registry& registry, const GroupSpec& spec = {}) {
  const Group group = registry.NewGroup({0}, spec).value_or(Group());
  EXPECT_OK(group.native());
  return group;
}

void MakeAndDestroy(Registry& registry, int groups) {
  for (int i = 0; i < groups; ++i) Make(registry);
  EXPECT_EQ(registry.Destroy().Count("communicator", Report::kReleased), groups);
}

// How many times the bytes ten times the groups take.
double Growth(const Workload& workload) {
  double cost[2] = {};
  for (const int groups : {kFew, kMany}) {
    WithRegistries(1, {}, /*thread_safe=*/false, [&](Registry& registry) {
      const int64_t before = bytes_allocated;
      workload(registry, groups);
      cost[groups == kMany] = static_cast<double>(bytes_allocated - before);
    });
  }
  return cost[1] / cost[0];
}

TEST(Linear, MakingAndDestroying) { EXPECT_LT(Growth(MakeAndDestroy), 11); }

TEST(Linear, GroupsInLanesWithCallbacksThatAreAborted) {
  const auto workload = [](Registry& registry, int groups) {
    for (int i = 0; i < groups; ++i) {
      const Group group = Make(registry, {.lane = absl::StrCat("lane ", i / 2)});
      EXPECT_OK(registry.AttachCallback({group}, [] { return absl::OkStatus(); }));
      EXPECT_OK(registry.Default());
    }
    EXPECT_EQ(registry.Abort().Count("callback", Report::kAborted), groups);
  };
  EXPECT_LT(Growth(workload), 11);
}

TEST(Linear, ReleasingOneByOne) {
  const auto workload = [](Registry& registry, int groups) {
    for (int i = 0; i < groups; ++i) Make(registry);
    for (const Group& group : registry.groups()) EXPECT_TRUE(registry.Release({group}).clean());
  };
  EXPECT_LT(Growth(workload), 11);
}

TEST(Linear, TheCountSeesAWalkOverAllGroupsInEachCall) {
  const auto workload = [](Registry& registry, int groups) {
    for (int i = 0; i < groups; ++i) {
      Make(registry);
      EXPECT_EQ(std::ssize(registry.groups()), i + 1);
    }
  };
  EXPECT_GT(Growth(workload), 15);
}

// What ten more cycles add to the bytes held, once the flight recorder has filled.
int64_t HeldByLaterCycles(const Workload& cycle) {
  int64_t added = 0;
  WithRegistries(1, {}, /*thread_safe=*/false, [&](Registry& registry) {
    // The recorder forgets dead histories in batches, so compare the most held in each run.
    const auto most_held = [&] {
      int64_t most = 0;
      for (int i = 0; i < 10; ++i) {
        cycle(registry, kFew);
        most = std::max(most, bytes_held.load());
      }
      return most;
    };
    const int64_t first = most_held();
    added = most_held() - first;
  });
  return added;
}

TEST(Linear, CyclesHoldNoMoreMemory) {
  constexpr int64_t kOneCycle = 16 * kFew;  // Less than a cycle that kept anything of each group.
  EXPECT_LT(HeldByLaterCycles(MakeAndDestroy), kOneCycle);
  std::vector<Group> kept;
  const auto keep_handles = [&](Registry& registry, int groups) {
    kept.push_back(Make(registry));
    registry.Destroy();
    MakeAndDestroy(registry, groups);
  };
  EXPECT_GT(HeldByLaterCycles(keep_handles), kOneCycle);
}

}  // namespace
}  // namespace cohort::test
