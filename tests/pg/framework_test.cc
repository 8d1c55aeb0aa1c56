// What a framework's backend needs: sound results, cheap names and teardowns that overlap.
#include <mutex>

#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;
using OnNccl = RegistryTest;

TEST_F(Anywhere, SynchronizeVouchesForFinishedWork) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
  Write(in(), std::vector{Rank() + 1});
  EXPECT_OK(pair.AllReduce(in(), out(), 1, kInt32, kSum, stream()));
  EXPECT_OK(pair.Synchronize(stream()));
  EXPECT_TRUE(pair.Finished().value_or(false));
  EXPECT_EQ(Read<int>(out(), 1), std::vector{3});
  EXPECT_CLEAN(registry_->Destroy());
  EXPECT_TRUE(IsStale(pair.Synchronize(stream())));
}

TEST_F(OnNccl, SynchronizeFailsWhereAWaitForTheStreamSucceeds) {
  std::mutex mutex;
  std::vector<std::string> warned;
  const auto before_abort = [&](const absl::Status& cause, absl::Span<const Group> cut_short) {
    const std::lock_guard lock(mutex);
    for (const Group& group : cut_short) warned.push_back(group.name());
    if (cut_short.empty()) return;
    EXPECT_TRUE(absl::IsDeadlineExceeded(cause)) << cause;
    EXPECT_EQ(driver().cuStreamQuery(stream()), CUDA_ERROR_NOT_READY);
  };
  START(2, {.collective_deadline = absl::Seconds(1), .before_abort = before_abort});
  ASSERT_OK_AND_ASSIGN(const Group stuck, registry_->NewGroup({0, 1}, {.name = "stuck"}));
  ASSERT_OK_AND_ASSIGN(const Group idle, registry_->NewGroup({0, 1}, {.name = "idle"}));
  Meet();
  EXPECT_TRUE(Sums(idle));
  EXPECT_TRUE(Sums(stuck));
  if (Rank() == 0) {
    EXPECT_OK(stuck.AllReduce(in(), out(), 1, kInt64, kSum, stream()));
    EXPECT_FALSE(stuck.Finished().value_or(true));
    EXPECT_TRUE(Fails(stuck.Synchronize(stream()), {"not done within 1s"}));
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream()));
    EXPECT_FALSE(stuck.Synchronize(stream()).ok());
  }
  Meet();
  registry_.reset();
  const std::lock_guard lock(mutex);
  EXPECT_EQ(warned, std::vector<std::string>(Rank() == 0 ? 1 : 0, "stuck"));
}

TEST_F(OnNccl, SynchronizeFailsOnALateRankWhosePeerHasAborted) {
  START(2, {.collective_deadline = absl::Seconds(5)});
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
  EXPECT_TRUE(Sums(pair));
  Write(in(), std::vector{1});
  if (Rank() == 0) {
    EXPECT_OK(pair.AllReduce(in(), out(), 1, kInt32, kSum, stream()));
    absl::SleepFor(absl::Milliseconds(500));  // For the kernel to begin.
    registry_->Abort();
  }
  Meet();
  if (Rank() == 0) return;
  absl::Status status = pair.AllReduce(in(), out(), 1, kInt32, kSum, stream());
  status.Update(pair.Synchronize(stream()));
  EXPECT_FALSE(status.ok());
  // Over sockets the kernel waits for ever. Between local GPUs it ends, with a wrong sum.
  if (!simulated()) return;
  EXPECT_TRUE(Fails(status, {"rank 0 aborted it with work in flight"}));
  EXPECT_EQ(Read<int>(out(), 1), std::vector{1});
}

TEST_F(OnNccl, EachMemberScalesItsOwnInputAndKeepsIt) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
  ASSERT_OK_AND_ASSIGN(const Group alone, registry_->NewGroup({Rank()}));
  const float by = Rank() == 0 ? 0.5F : 4.0F;
  const std::vector<float> given = {2, 6, by};
  Write(in(), given);
  for (const Factor factor : {Factor{&by}, Factor{in() + 2 * sizeof(float), true}}) {
    EXPECT_OK(pair.AllReduce(in(), out(), 2, kFloat32, factor, stream()));
    EXPECT_EQ(Read<float>(out(), 2), (std::vector<float>{9, 27}));
    EXPECT_OK(pair.ReduceScatter(in(), out(), 1, kFloat32, factor, stream()));
    EXPECT_EQ(Read<float>(out(), 1)[0], Rank() == 0 ? 9 : 27);
    EXPECT_OK(alone.AllReduce(in(), out(), 1, kFloat32, factor, stream()));
    EXPECT_EQ(Read<float>(out(), 1)[0], 2 * by);
    EXPECT_OK(pair.Reduce(in(), out(), 1, kFloat32, factor, 1, stream()));
    EXPECT_EQ(Read<float>(out(), 1)[0], Rank() == 0 ? 2 * by : 9);
  }
  EXPECT_EQ(Read<float>(in(), 3), given);
  EXPECT_TRUE(Fails(pair.AllReduce(in(), out(), 1, kFloat32, Factor{}, stream()), {"null"}));
}

TEST_F(Anywhere, ReducesEightBitFloatsAndSaturates) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
  using Bytes = std::vector<uint8_t>;
  // Twice 1.5, -1, the smallest number and the largest.
  for (const auto& [type, given, doubled] :
       {std::tuple(kFloat8E4M3, Bytes{0x3c, 0xb8, 1, 0x7e}, Bytes{0x44, 0xc0, 2, 0x7e}),
        std::tuple(kFloat8E5M2, Bytes{0x3e, 0xbc, 1, 0x7b}, Bytes{0x42, 0xc0, 2, 0x7b})}) {
    Write(in(), given);
    EXPECT_OK(pair.AllReduce(in(), out(), 4, type, kSum, stream()));
    EXPECT_EQ(Read<uint8_t>(out(), 4), doubled);
  }
}

TEST_F(OnNccl, ADeferredGroupCostsNoMessageUntilItIsUsed) {
  START(4, {.lazy = true});
  const int64_t rounds = registry_->traffic().rounds;
  const auto name = [&](const char* lane) {
    return registry_->NewGroup({0, 1, 2, 3}, {.lane = lane, .deferred = true}).value_or(Group());
  };
  const Group unused = name(""), first = name("model"), second = name("model"), warmed = name("");
  EXPECT_CLEAN(registry_->Release({unused}));
  EXPECT_EQ(registry_->traffic().rounds, rounds);
  EXPECT_EQ(Held("communicator"), 0);

  EXPECT_TRUE(Sums(second));
  EXPECT_CLEAN(registry_->Release({second}));
  EXPECT_TRUE(Sums(first));
  EXPECT_EQ(Held("communicator"), 1);
  EXPECT_OK(registry_->WarmUp());
  EXPECT_EQ(Held("communicator"), 2);
  EXPECT_TRUE(Sums(warmed));
  EXPECT_EQ(warmed.nvls(), registry_->info().nvls.ok());

  const std::vector both = {first, warmed};
  const Report report =
      Rank() == 0 ? registry_->Release(both) : registry_->ReleaseInBackground(both).get();
  EXPECT_CLEAN(report);
  EXPECT_EQ(report.Count("communicator", Report::kReleased), 2);
}

TEST_F(Simulated, WarmUpComparesDeferredGroupsToo) {
  START(3, {.deadline = kShortDeadline, .lazy = true});
  const std::vector<GroupSpec> differing = {
      {.name = absl::StrCat("group ", Rank()), .deferred = true},
      {.lane = absl::StrCat("lane ", Rank()), .deferred = true},
      {.options = {.max_ctas = 4 + Rank()}, .deferred = true}};
  for (const GroupSpec& spec : differing) {
    if (Rank() < 2) {
      EXPECT_OK(registry_->NewGroup({0, 1}, spec));
    }
    EXPECT_TRUE(Fails(registry_->WarmUp(), {"disagree", "deferred group"}));
    EXPECT_EQ(sim::LiveCommunicators(), 0);
    EXPECT_CLEAN(registry_->Destroy());
  }
}

TEST_F(Simulated, DeferredGroupsCompareSettingsAtFirstUseAndMeetAtTheirEnd) {
  START(2, {.deadline = kShortDeadline, .lazy = true});
  const GroupSpec differing = {.options = {.max_ctas = 4 + Rank()}, .deferred = true};
  ASSERT_OK_AND_ASSIGN(const Group odd, registry_->NewGroup({0, 1}, differing));
  EXPECT_TRUE(Fails(odd.Barrier(stream()), {"disagree", "options"}));

  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}, {.deferred = true}));
  EXPECT_TRUE(Sums(pair));
  Meet();
  if (Rank() == 1) registry_->Abort("it has had enough");
  EXPECT_TRUE(Rank() == 1 || Fails(registry_->Release({pair}).forced, {"it has had enough"}));
}

}  // namespace
}  // namespace cohort::test
