#include "tools/common/cli.h"

#include <unistd.h>

#include <fstream>

#include "tests/support/matchers.h"
#include "tools/common/output.h"

namespace cohort::tools {
namespace {

using test::Fails;
using Words = std::vector<std::string>;

class Flags : public testing::Test {
 protected:
  Flags() {
    cli_.Add("share_gpu", &share_, "share");
    cli_.Add("cycles", &cycles_, "how many", 1);
    cli_.Add("deadline", &deadline_, "how long");
    cli_.AddChoice("backend", &backend_, "which", {"auto", "nccl"});
    cli_.Add("workload", &workload_, "what", {"graphs", "lazy", "windows"});
    cli_.Example("tool --cycles=3", "a short run");
  }

  bool share_ = false;
  int cycles_ = 10;
  absl::Duration deadline_ = absl::Seconds(30);
  std::string backend_ = "auto";
  Words workload_ = {"windows"};
  CommandLine cli_{"tool", "[FLAGS]", "Does things."};
};

TEST_F(Flags, TakeEverySpelling) {
  ASSERT_OK(cli_.Parse({"--share-gpu", "--cycles=2", "--cycles", "3", "--deadline=1.5", "--backend",
                        "NCCL", "--workload", "lazy", "graphs", "--workload=lazy"}));
  EXPECT_TRUE(share_);
  EXPECT_EQ(cycles_, 3);
  EXPECT_EQ(deadline_, absl::Milliseconds(1500));
  EXPECT_EQ(backend_, "nccl");
  EXPECT_EQ(workload_, (Words{"lazy", "graphs", "lazy"}));
  EXPECT_TRUE(cli_.Given("share_gpu"));
  ASSERT_OK(cli_.Parse({"--no-share_gpu", "--deadline=2m"}));
  EXPECT_FALSE(share_);
  EXPECT_EQ(deadline_, absl::Minutes(2));
}

TEST_F(Flags, TakeValuesAsTheyAre) {
  std::string path;
  Words names;
  cli_.Add("path", &path, "where");
  cli_.Add("names", &names, "who");
  for (const std::string value : {"-", "-h", "-1", "[a]", "[[aa]]", "{}", "++", "=", "a=b", " "}) {
    ASSERT_OK(cli_.Parse({"--", "--PATH", value}));
    EXPECT_EQ(path, value);
  }
  ASSERT_OK(cli_.Parse({"--path=--Odd-Name", "--names", "[a,b]", "-c", "--workload="}));
  EXPECT_EQ(path, "--Odd-Name");
  EXPECT_EQ(names, (Words{"[a", "b]", "-c"}));
  EXPECT_TRUE(workload_.empty());
  EXPECT_TRUE(Fails(cli_.Parse({"--path=", "x"}), {"empty"}));
  EXPECT_TRUE(Fails(cli_.Parse({"--names=a", "b"}), {"unexpected argument"}));
}

TEST_F(Flags, ExplainMistakes) {
  EXPECT_TRUE(Fails(cli_.Parse({"--cylces=3"}), {"--cylces", "did you mean --cycles?"}));
  EXPECT_TRUE(Fails(cli_.Parse({"-cycles=3"}), {"did you mean --cycles?"}));
  EXPECT_TRUE(Fails(cli_.Parse({"--cycles=0"}), {"--cycles", "from 1"}));
  EXPECT_TRUE(Fails(cli_.Parse({"--cycles", "--share_gpu"}), {"needs a value"}));
  EXPECT_TRUE(Fails(cli_.Parse({"--deadline=-1s"}), {"positive duration"}));
  EXPECT_TRUE(Fails(cli_.Parse({"--workload=lazy,grahps"}), {"did you mean graphs?"}));
  EXPECT_TRUE(Fails(cli_.Parse({"--share_gpu=2"}), {"switch"}));
  EXPECT_TRUE(Fails(cli_.Parse({"--no_cycles"}), {"unknown flag"}));
  EXPECT_TRUE(Fails(cli_.Parse({"stray"}), {"unexpected argument"}));
}

TEST_F(Flags, LeaveACommandItsOwn) {
  Words arguments;
  cli_.TakeArguments(&arguments);
  EXPECT_EQ(cli_.Parse({"--workload", "lazy", "python", "--help"}).value(), std::nullopt);
  EXPECT_EQ(arguments, (Words{"python", "--help"}));
  ASSERT_OK(cli_.Parse({"--", "--cycles=0"}));
  EXPECT_EQ(arguments, Words{"--cycles=0"});
  EXPECT_TRUE(
      test::Mentions(cli_.Parse({"--help"}).value().value(),
                     {"usage: tool", "tool --cycles=3", "--backend=auto|nccl", "(default 30s)"}));
}

TEST(Output, TextStaysText) {
  const std::string text = "</a>&\"'\\\x1b\n\xFF\xED\xA0\x80\u00e9\xE2\x82";
  const std::string invalid = "\uFFFD\uFFFD\uFFFD\uFFFD\u00e9\uFFFD";
  EXPECT_EQ(JsonText(text), R"("\u003c/a\u003e\u0026\"'\\\u001b\n)" + invalid + "\"\n");
  EXPECT_EQ(JsonText("\x7F\u009B\u2028"), R"("\u007f\u009b\u2028")"
                                          "\n");
  EXPECT_EQ(EscapeMarkup("\r\t\u009B\uFFFF"), "&#13;\t\uFFFD\uFFFD");
  EXPECT_EQ(EscapeMarkup(text), "&lt;/a&gt;&amp;&quot;&#39;\\\uFFFD\n" + invalid);
  EXPECT_EQ(EscapeTerminal(text), "</a>&\"'\\\uFFFD\n" + invalid);
  EXPECT_EQ(QuoteShell("--tp=2"), "--tp=2");
  EXPECT_EQ(QuoteShell("it's $x"), R"('it'\''s $x')");
}

TEST(Output, ReportsReplaceNeitherOneAnotherNorAnInput) {
  const std::string folder = testing::TempDir();
  const std::string file = folder + "report";
  ASSERT_EQ(symlink("report", (folder + "link").c_str()), 0);
  for (const std::string& other : {file, folder + "./report", folder + "link"}) {
    EXPECT_TRUE(Fails(CheckReports({{"--a", file}, {"--b", other}}), {"--a and --b", other}));
    EXPECT_TRUE(Fails(CheckReports({{"--a", file}}, {other}), {"--a would replace", other}));
  }
  EXPECT_TRUE(Fails(CheckReports({{"--a", "-"}, {"--b", "/dev/fd/1"}}), {"standard output"}));
  EXPECT_TRUE(Fails(CheckReports({{"--a", "/dev/fd/999"}}), {"cannot write /dev/fd/999"}));
  EXPECT_OK(CheckReports({{"--a", "/dev/null"}, {"--b", "/dev/null"}, {"--c", "-"}}, {"-", ""}));
  EXPECT_FALSE(std::ifstream(file).good());
}

}  // namespace
}  // namespace cohort::tools
