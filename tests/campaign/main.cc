// Plays scenarios on the simulator and prints a few lines for each, which driver.py reads.
//
//   campaign seed FIRST END          the seeds from FIRST up to END
//   campaign exit SEED               one in which a rank exits; needs mpirun --enable-recovery
//   campaign points RANK FIRST STEP  an error at each call of one cycle on RANK, or at a share
//   campaign point FAULT             one of those
//   campaign control NAME            a negative control
#include <mpi.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "gpu/nccl.h"
#include "tests/campaign/trial.h"

namespace cohort::test {
namespace {

absl::Status Equip(Rig& rig) {
  MPI_Comm_rank(MPI_COMM_WORLD, &rig.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rig.size);
  if (!sim::Loaded()) return absl::FailedPreconditionError("start it with ./run campaign");
  COHORT_ASSIGN_OR_RETURN(const gpu::Nccl* nccl, gpu::Nccl::Load());
  rig.nccl_version = nccl->version;
  COHORT_ASSIGN_OR_RETURN(rig.device, gpu::Device::Open(rig.rank));
  COHORT_ASSIGN_OR_RETURN(rig.stream, gpu::MakeStream(rig.device));
  COHORT_ASSIGN_OR_RETURN(rig.in, gpu::MakeDeviceMemory(rig.device, Rig::kBytes));
  COHORT_ASSIGN_OR_RETURN(rig.out, gpu::MakeDeviceMemory(rig.device, Rig::kBytes));
  return absl::OkStatus();
}

void Print(std::string_view what, std::string_view text) {
  std::cout << absl::StrCat(what, " ", absl::StrReplaceAll(text, {{"\n", " "}}), "\n")
            << std::flush;
}

// A busy machine can make a call late, so a verdict that says no more gets two further hearings.
Verdict Judge(const Rig& rig, Board& board, const std::string& name, Scenario scenario,
              const std::string& sabotage = "") {
  if (rig.rank == 0) Print("begin", absl::StrCat(name, " ", scenario.ToString()));
  for (int hearing = 1;; ++hearing) {
    Verdict verdict = Try(rig, board, scenario, sabotage);
    const bool prints = verdict.live[0] == rig.rank;
    if (std::ssize(verdict.live) < rig.size && scenario.action != "exit") _exit(1);  // A crash.
    const bool doubtful = !verdict.violations.empty() &&
                          std::ranges::all_of(verdict.violations, [](const std::string& one) {
                            return one.starts_with("late:") || one.starts_with("timeout:");
                          });
    if (doubtful && hearing < 3 && sabotage.empty() && std::ssize(verdict.live) == rig.size) {
      if (prints) Print("again", verdict.violations[0]);
      scenario.options.deadline *= 3;
      continue;
    }
    if (!prints) return verdict;
    if (!verdict.first_failure.empty()) Print("failure", verdict.first_failure);
    for (const std::string& violation : verdict.violations) Print("violation", violation);
    Print("end", absl::StrCat(absl::ToInt64Milliseconds(verdict.overrun),
                              " action:", scenario.action, " ", absl::StrJoin(verdict.tags, " ")));
    return verdict;
  }
}

// By name and count, as threads reorder calls from one run to the next.
void SweepPoints(const Rig& rig, Board& board, int rank, size_t first, size_t step) {
  std::map<std::string, int> counts;
  for (const sim::Call& call : Try(rig, board, OneCycle(""), "").calls) ++counts[call.function];
  const std::string note =
      board.Exchange(absl::StrJoin(counts, " ", absl::PairFormatter(" ")))[rank];
  const std::vector<std::string> words = absl::StrSplit(note, ' ');
  for (size_t i = 0; i < words.size(); i += 2) {
    for (int nth = 1; nth <= std::stoi(words[i + 1]); ++nth) {
      if (nth % step != first) continue;
      const std::string fault =
          absl::StrCat("call=", words[i], ",ranks=", rank, ",nth=", nth, ",action=error:2");
      Judge(rig, board, "point:" + fault, OneCycle(fault));
    }
  }
}

int Main(const std::vector<std::string>& arguments) {
  Rig rig;
  if (const absl::Status status = Equip(rig); !status.ok() || arguments.size() < 2) {
    std::cerr << "campaign: see docs/verification.md; " << status << '\n';
    return 2;
  }
  Board board(absl::StrCat(std::getenv("SIM_STATE"), "/board"), rig.rank, rig.size);
  MPI_Barrier(MPI_COMM_WORLD);
  const std::string& mode = arguments[0];
  const auto number = [&](int index) { return std::stoi(arguments.at(index)); };
  const std::string name = absl::StrCat(mode, ":", arguments[1]);
  if (mode == "seed") {
    for (int seed = number(1); seed < number(2); ++seed) {
      Judge(rig, board, absl::StrCat("seed:", seed),
            RandomScenario(seed, rig.size, rig.nccl_version, /*exits=*/false));
    }
  } else if (mode == "exit") {
    Judge(rig, board, name, RandomScenario(number(1), rig.size, rig.nccl_version, /*exits=*/true));
  } else if (mode == "points") {
    SweepPoints(rig, board, number(1), number(2), number(3));
  } else if (mode == "point") {
    Judge(rig, board, name, OneCycle(arguments[1]));
  } else {
    Judge(rig, board, name, OneCycle(""), arguments[1]);
  }
  // MPI_Finalize would wait for a dead rank, and freeing the rig for what has been stranded.
  const bool all_live = std::ssize(board.Exchange("")) == rig.size;
  if (all_live) MPI_Finalize();
  _exit(0);
}

}  // namespace
}  // namespace cohort::test

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  return cohort::test::Main({argv + 1, argv + argc});
}
