// What a healthy library cannot make cohort-stress say, tested on made-up records.

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "tools/stress/render.h"
#include "tools/stress/verdict.h"

namespace cohort::tools::stress {
namespace {

constexpr size_t kDescriptors = IndexOf(witness::Resource::kDescriptors);

// Two ranks that hold nothing but descriptors, of which rank 1 gains some in each cycle.
std::vector<Record> TwoRanks(int cycles, int gain = 0) {
  std::vector<Record> records = {Recorder(0).Copy(), Recorder(1).Copy()};
  for (Record& record : records) {
    record.cycles = cycles;
    for (int i = 0; i < cycles; ++i) record.measures[kDescriptors].Add(10 + i * gain * record.rank);
  }
  return records;
}

Summary Judge(const std::vector<Record>& records, const std::vector<int>& silent = {}) {
  Settings settings;
  settings.cycles = records[0].cycles;
  return Summarize(settings, records.size() + silent.size(), records, silent);
}

TEST(Series, StaysInItsFirstStorage) {
  Series series;
  const int64_t* storage = series.samples.data();
  for (int i = 0; i < 1'000'000; ++i) series.Add(i);
  EXPECT_EQ(series.samples.data(), storage);
  for (size_t i = 0; i < series.samples.size(); ++i)
    ASSERT_EQ(series.samples[i], i * series.stride);
  EXPECT_GE(series.samples.back() + series.stride, 1'000'000);
  EXPECT_EQ(series.last, 999'999);
}

TEST(Verdict, GivesTheAmountForEachCycleOfALongRun) {
  EXPECT_EQ(Judge(TwoRanks(5000)).verdict, Verdict::kClean);
  const Summary summary = Judge(TwoRanks(5000, /*gain=*/3));
  ASSERT_EQ(summary.findings.size(), 1);
  EXPECT_EQ(summary.findings[0].ranks, std::vector{1});
  EXPECT_DOUBLE_EQ(summary.findings[0].per_cycle, 3);
}

TEST(Verdict, NamesTheLeakBeforeTheHeapThatItTakes) {
  std::vector<Record> records = TwoRanks(50);
  for (int i = 0; i < 50; ++i) {
    records[1].measures[IndexOf(witness::Resource::kHeapBytes)].Add(i << 20);
    records[1].measures[kMpiCommunicators].Add(i);
  }
  const Summary summary = Judge(records);
  ASSERT_EQ(summary.findings.size(), 2);
  EXPECT_TRUE(absl::StartsWith(summary.headline, "leak: MPI communicators")) << summary.headline;
}

TEST(Series, DoubtsARiseAfterItsLastSample) {
  Series series;
  for (int i = 0; i < 5000; ++i) series.Add(i == 4999 ? 1 : 0);
  ASSERT_EQ(series.samples.back(), 0);
  EXPECT_TRUE(series.Judge({}).in_doubt);
}

TEST(Verdict, IsTheSameInTheTableThePageAndJunit) {
  std::vector<Record> records = TwoRanks(20);
  for (int i = 0; i < 20; ++i) {
    for (Record& record : records) {
      record.measures[IndexOf(witness::Resource::kGpuMemoryBytes)].Add(i << 22);
    }
    records[1].measures[IndexOf(witness::Resource::kDeviceAllocationBytes)].Add(i << 22);
  }
  const Summary summary = Judge(records);
  const auto count = [](const std::string& text, const char* part) {
    return std::vector<std::string>(absl::StrSplit(text, part)).size() - 1;
  };
  EXPECT_EQ(count(RenderText(summary), "GROWING"), 2);
  EXPECT_EQ(count(RenderHtml(summary), "<figure class=\"growing\""), 2);
  EXPECT_EQ(count(RenderJunit(summary), "<failure "), 2);
}

TEST(Verdict, ADoubtThatWasNotResolvedIsNotClean) {
  std::vector<Record> records = TwoRanks(20);
  for (Record& record : records) record.extended = true;
  EXPECT_EQ(Judge(records).verdict, Verdict::kFailed);
}

TEST(Verdict, ArenasThatFillAreExplainedAndClean) {
  std::vector<Record> records = TwoRanks(30);
  for (int64_t i = 0; i < 30; ++i) {
    records[1].measures[IndexOf(witness::Resource::kHeapFreeBytes)].Add(i * (27 << 20));
  }
  const Summary summary = Judge(records);
  EXPECT_EQ(summary.verdict, Verdict::kClean);
  EXPECT_TRUE(absl::StrContains(RenderText(summary), "gained 783 MiB of free memory on rank 1"));
}

TEST(Verdict, WeighsProblemsAgainstOneAnother) {
  std::vector<Record> records = TwoRanks(20);
  records[0].wrong = {"a bad sum"};
  EXPECT_EQ(Judge(records).verdict, Verdict::kWrong);
  EXPECT_EQ(ExitStatus(Verdict::kWrong), 1);
  records[1].failure = "an error";
  EXPECT_EQ(Judge(records).verdict, Verdict::kFailed);
  records[1].measures = TwoRanks(20, /*gain=*/1)[1].measures;
  EXPECT_EQ(Judge(records).verdict, Verdict::kLeak);
  EXPECT_EQ(Judge(records, /*silent=*/{2}).verdict, Verdict::kFailed);
}

TEST(Verdict, NamesTheGroupAndSiteOfALedgerEntryAsText) {
  std::vector<Record> records = TwoRanks(1);
  records[1].leftovers = {{"graph", "step", "train.cc:7", "still held", {"</script><b>\x1b\xff"}}};
  const Summary summary = Judge(records);
  EXPECT_EQ(summary.verdict, Verdict::kLeak);
  EXPECT_TRUE(absl::StrContains(summary.headline, "made at train.cc:7"));
  for (const std::string& markup : {RenderHtml(summary), RenderJunit(summary)}) {
    EXPECT_TRUE(absl::StrContains(markup, "&lt;/script&gt;&lt;b&gt;"));
    for (const char* raw : {"</script>", "\x1b", "\xff"})
      EXPECT_FALSE(absl::StrContains(markup, raw));
  }
  EXPECT_TRUE(absl::StrContains(RenderJson(summary),
                                "\"\\u003c/script\\u003e\\u003cb\\u003e\\u001b\xef\xbf\xbd\""));
}

}  // namespace
}  // namespace cohort::tools::stress
