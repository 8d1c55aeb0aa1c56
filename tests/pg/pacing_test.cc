// Creation on ranks that have fewer cores than communicators to make.
#include <sched.h>

#include <thread>

#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

// TwoByTwo has five communicators of several members, and one core allows two at a time.
class SimulatedOneCore : public RegistryTest {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof all_, &all_), 0);
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  }

  void TearDown() override {
    EXPECT_EQ(sched_setaffinity(0, sizeof all_, &all_), 0);
    RegistryTest::TearDown();
  }

 private:
  cpu_set_t all_ = {};
};

TEST_F(SimulatedOneCore, AThirdCreationWaitsButNotForEver) {
  START(4);
  sim::SetFaults("call=ncclCommInitRankConfig,action=hang");
  const absl::Time began = absl::Now();
  std::thread observer([began] {
    EXPECT_TRUE(Eventually([] { return sim::Strikes().size() > 2; }));
    EXPECT_GE(absl::Now() - began, absl::Milliseconds(500));  // No load can make it shorter.
    EXPECT_TRUE(Eventually([] { return sim::Strikes().size() == 5; }));
    sim::ReleaseHangs();
  });
  EXPECT_OK(registry_->Initialize(TwoByTwo()));
  observer.join();
  sim::SetFaults("");
  EXPECT_TRUE(AllSum());
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(SimulatedOneCore, AFailureLeavesNoIdUnused) {
  START(4);
  const int64_t before = sim::Calls("ncclCommInitRankConfig");
  sim::SetFaults("call=ncclCommInitRankConfig,ranks=2,nth=1,action=error:2");
  EXPECT_TRUE(Fails(registry_->Initialize(TwoByTwo()), {"failed on rank 2"}));
  sim::SetFaults("");
  EXPECT_EQ(sim::Calls("ncclCommInitRankConfig") - before, 5);
  EXPECT_TRUE(Eventually([] { return !sim::LiveObjects().contains("ids"); }));
}

}  // namespace
}  // namespace cohort::test
