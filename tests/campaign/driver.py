"""Shares fault scenarios among mpirun jobs and sums up the verdicts; see docs/verification.md."""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable

from tests.support.launch import launch

PROGRAM = "tests/campaign/campaign"
# A block of seeds shares a job, and so a version of NCCL and a number of ranks.
BLOCK = 25
VERSIONS = ("2.28.9", "2.32.0", "2.27.7", "2.29.7", "2.31.2")
RANKS = (4, 4, 3, 4, 6, 4, 2)


@dataclasses.dataclass
class Result:
    name: str
    description: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    violations: list[str] = dataclasses.field(default_factory=list)
    tags: list[str] = dataclasses.field(default_factory=list)
    overrun_ms: int = 0

    def __str__(self) -> str:
        replay = f"./run campaign --replay={self.name}"
        return "\n  ".join([replay, self.description, *self.notes, *self.violations])


def run_job(*arguments: object, block: int = 0, recovery: bool = False) -> list[Result]:
    """A job that dies or hangs has that counted against its last scenario."""
    # Each yield of a poll would give a whole time slice to whatever else the machine is running.
    options = ["--timeout", "900", "--mca", "mpi_yield_when_idle", "0"]
    options += ["--enable-recovery"] if recovery else []
    environment = {"SIM_NCCL_VERSION": VERSIONS[block % len(VERSIONS)]}
    if block % 3 == 0:  # So few ranks would never be tuned to NVLS.
        environment["NCCL_ALGO"] = "NVLS"
    ranks = RANKS[block % len(RANKS)]
    job = launch("sim", ranks, *options, PROGRAM, *arguments, env=environment, timeout=None)
    results: list[Result] = []
    for line in job.stdout.splitlines():
        kind, _, text = line.partition(" ")
        if kind == "begin":
            name, _, description = text.partition(" ")
            results.append(Result(name, f"{ranks} ranks, {environment}, {description}"))
        elif results and kind == "violation":
            results[-1].violations.append(text)
        elif results and kind == "end":
            overrun, *results[-1].tags = text.split()
            results[-1].overrun_ms = int(overrun)
        elif results:
            results[-1].notes.append(line)
    if not results:
        results.append(Result(":".join(map(str, arguments[:2]))))
    if not results[-1].tags or (job.returncode != 0 and not recovery):
        results[-1].violations.append(f"crash: status {job.returncode}\n{job.stderr[:2000]}")
    return results


def run_seeds(first: int, end: int) -> list[Result]:
    """Seeds of one block. After a crash, a new job goes on with the next."""
    results: list[Result] = []
    while first + len(results) < end:
        results += run_job("seed", first + len(results), end, block=first // BLOCK)
    return results


def run_exit(seed: int) -> list[Result]:
    return run_job("exit", seed, block=seed, recovery=True)


Task = Callable[[], list[Result]]


def seed_tasks(first: int, count: int) -> list[Task]:
    end = first + count
    edges = sorted({first, *range(first - first % BLOCK + BLOCK, end, BLOCK), end})
    return [functools.partial(run_seeds, *pair) for pair in itertools.pairwise(edges)]


def exit_tasks(first: int, count: int) -> list[Task]:
    return [functools.partial(run_exit, seed) for seed in range(first, first + count)]


def point_tasks(ranks: Iterable[int], shares: int = 2) -> list[Task]:
    return [
        functools.partial(run_job, "points", rank, share, shares)
        for rank in ranks
        for share in range(shares)
    ]


def run_tasks(tasks: list[Task], jobs: int) -> list[Result]:
    """Prints each scenario that breaks a promise as soon as its job has ended."""
    results: list[Result] = []
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        for done in concurrent.futures.as_completed([pool.submit(task) for task in tasks]):
            for result in done.result():
                results.append(result)
                if result.violations:
                    print(result, flush=True)
    return results


def figures(results: list[Result]) -> str:
    tags = collections.Counter(tag for result in results for tag in result.tags)
    calls = [tag for tag in tags if tag.startswith("call:")]
    again = [(r.name, note) for r in results for note in r.notes if note.startswith("again ")]
    lines = [f"{tags[tag]:6} {tag}" for tag in sorted(tags) if tag not in calls]
    lines.append(f"{len(calls):6} different functions struck")
    lines.append(f"{max(r.overrun_ms for r in results):6} ms past the deadline at most")
    lines += [f"{name} was run {note}" for name, note in again]
    return "\n".join(lines)


def replay(name: str) -> list[Result]:
    mode, _, value = name.partition(":")
    if mode == "seed":
        return run_seeds(int(value), int(value) + 1)
    return run_exit(int(value)) if mode == "exit" else run_job(mode, value)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run campaign", description=__doc__)
    parser.add_argument("scenarios", type=int, nargs="?", default=200, help="default: 200")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--exits", type=int, help="further ones in which a rank exits (1 in 50)")
    parser.add_argument("--points", action="store_true", help="add all points of a 4-rank cycle")
    parser.add_argument("--jobs", type=int, default=6, help="mpirun jobs at a time")
    parser.add_argument("--replay", metavar="NAME", help="one scenario, such as seed:17")
    flags = parser.parse_args()
    began = time.monotonic()
    if flags.replay:
        results = replay(flags.replay)
        print(results[0])
    else:
        exits = flags.scenarios // 50 if flags.exits is None else flags.exits
        tasks = point_tasks(range(4) if flags.points else [])
        tasks += seed_tasks(flags.first, flags.scenarios) + exit_tasks(flags.first, exits)
        if not tasks or flags.jobs < 1:
            parser.error("ask for at least one scenario and one job")
        results = run_tasks(tasks, flags.jobs)
    print(f"On the simulator, in {time.monotonic() - began:.0f} s:\n{figures(results)}")
    failed = sum(bool(result.violations) for result in results)
    print(f"{len(results) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
