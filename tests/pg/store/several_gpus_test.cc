// One process with two GPUs.

#include <thread>

#include "tests/pg/store/forked.h"

namespace cohort::test {
namespace {

class SeveralGpus : public ForkedTest {};

TEST_F(SeveralGpus, EachRegistryOfAProcessNeedsAThreadOfItsOwn) {
  RunRanks(1, {}, [&](int) {
    std::unique_ptr<Registry> registries[2];
    const auto on_both = [&](const std::function<void(int)>& body) {
      const std::jthread other(body, 1);
      body(0);
    };
    const auto create = [&](int rank) {
      return Registry::Create(StoreBootstrap(backing_->Open(), rank, 2), {.device = rank});
    };
    {
      const ScopedDeadline deadline(absl::Milliseconds(100));
      EXPECT_TRUE(Fails(create(0), {"a thread of its own"}));
    }
    on_both([&](int rank) { registries[rank] = *create(rank); });
    on_both([&](int rank) {
      ASSERT_OK(registries[rank]->Initialize({}));
      ExpectSum(*registries[rank], registries[rank]->Find(kData), 3);
      EXPECT_TRUE(registries[rank]->Destroy().clean());
    });
    {
      const ScopedDeadline deadline(absl::Seconds(1));
      EXPECT_TRUE(Fails(registries[0]->Initialize({}), {"This process also has rank 1"}));
    }
    on_both([&](int rank) { registries[rank].reset(); });
  });
}

}  // namespace
}  // namespace cohort::test
