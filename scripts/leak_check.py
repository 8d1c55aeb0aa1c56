#!/usr/bin/env python3
"""Runs cohort-stress over layouts, backends and workloads, and over leaks that it must catch."""

import argparse
import concurrent.futures
import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SIMULATE = Path(__file__).absolute().parent.parent / "tests/sim/simulate.sh"
CYCLES = 20  # Within which a leak must be named.
SWITCH_CYCLES = 12  # The fewest that judge every count. A cycle takes seconds there.
PLATFORMS = ["host", "sim", "gpu", "switch"]
# Where NVLS is never chosen, communicators can be small, and must bind their data at once.
STEERED = ["NCCL_RUNTIME_CONNECT=0", "NCCL_MAX_CTAS=2"]
# One group of eight, on which NCCL chooses NVLS, and so binds registered buffers.
WIDE = "--tp=8 --sharing=all"
ATTACHED = "--workload=graphs,buffers,windows,symmetric,staging"
TIME_LIMIT_S = 600
FOUR = "--tp=2 --pp=2 --etp=1"
EIGHT = f"{FOUR} --ep=2"
NOISY = {"gpu_memory_bytes", "heap_bytes", "host_mapped_bytes", "stack_bytes"}
# The resource that must name each kind of leak, on the host backend and on NCCL.
NAMED_BY = {
    "communicator": ("mpi_communicators", "threads"),
    "multicast": (None, "multicast_bindings"),
    "memory": ("heap_bytes", "device_allocation_bytes"),
    "registration": (None, "multicast_bindings"),
    "heap": ("heap_bytes", "heap_bytes"),
    "mmap": ("host_mapped_bytes", "host_mapped_bytes"),
    "fd": ("descriptors", "descriptors"),
    "thread": ("threads", "threads"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """One run. With `leak`, its `leakers` leak, and that must be the verdict."""

    platform: str  # "host", "gpu", "switch" or "sim-VERSION".
    name: str
    ranks: int
    flags: str
    leak: str = ""
    cycles: int = CYCLES
    skip_kernels: bool = False  # On the switch, which lets NCCL choose NVLS.

    @property
    def leakers(self) -> list[int]:
        """The last rank, unless the leak takes a collective."""
        return list(range(0 if self.leak == "registration" else self.ranks - 1, self.ranks))

    @property
    def title(self) -> str:
        return f"{self.platform}-{self.name}"


@dataclasses.dataclass(frozen=True)
class Result:
    status: int
    output: str
    report: dict[str, Any]
    pool: dict[str, Any]  # What cohort-switch says.


def controls(platform: str, ranks: int, flags: str, multicast: bool) -> list[Case]:
    kinds = [kind for kind in NAMED_BY if NAMED_BY[kind][0] or (multicast and kind == "multicast")]
    return [Case(platform, f"leak-{kind}", ranks, flags, leak=kind) for kind in kinds]


def host_cases() -> list[Case]:
    return [
        Case("host", "plain", 4, FOUR, cycles=200),
        Case("host", "experts", 8, f"{EIGHT} --workload=all"),
        Case("host", "context", 6, "--cp=3 --pp=2 --sharing=none --abort_every=3 --cpu_twins"),
        Case("host", "idle", 4, f"{FOUR} --workload=reconfigure,background --keep_idle=4"),
        Case("host", "kept", 4, f"{FOUR} --workload=kept --abort_every=7"),
        *controls("host", 2, "--tp=2", multicast=False),
    ]


def simulator_cases() -> list[Case]:
    nvls = "--require_nvls --nvls_kib=1024"
    return [
        Case("sim-2.28.9", "experts", 8, f"{EIGHT} {nvls}"),
        Case("sim-2.28.9", "abort", 4, f"--tp=4 {nvls} {ATTACHED} --abort_every=3"),
        Case("sim-2.27.7", "all", 4, f"--tp=4 {nvls} --workload=all --sharing=all"),
        Case("sim-2.29.7", "all", 4, f"{FOUR} {nvls} --workload=all"),
        Case("sim-2.31.2", "nonblocking", 4, f"--ep=2 {nvls} --nonblocking --workload=background"),
        Case(
            "sim-2.32.3", "idle", 4, f"{FOUR} {nvls} --workload=reconfigure,suspend --keep_idle=4"
        ),
        Case("sim-2.32.3", "few-slots", 4, f"{FOUR} {nvls} --nvls_slots=2"),
        Case("sim-2.28.9", "warm", 4, f"--tp=4 {nvls} --workload=all,warm --abort_every=7"),
        Case("sim-2.32.3", "warm-kept", 4, f"{FOUR} {nvls} --workload=warm,kept,background"),
        Case("sim-2.28.9", "kept", 4, f"{FOUR} {nvls} --workload=all,kept --abort_every=7"),
        Case("sim-2.28.9", "leak-beside-kept", 2, "--tp=2 --workload=warm,kept", "communicator"),
        *controls("sim-2.28.9", 2, "--tp=2 --sharing=all --nvls_kib=1024", multicast=True),
        Case("sim-2.28.9", "leak-registration", 8, f"{WIDE} --extra_cycles=0", "registration"),
    ]


def gpu_cases(tool: str, reports: Path) -> list[Case]:
    """Asks the tool what the machine has. Empty without a GPU."""
    alone = run(Case("gpu", "probe", 1, "", cycles=1), tool, None, reports)
    if alone.report.get("backend") == "host":
        return []
    probe = run(Case("gpu", "probe", 4, "--tp=4 --backend=nccl", cycles=2), tool, None, reports)
    multicast = probe.report.get("nvls", {}).get("exercised", False)
    common = "--backend=nccl" + (" --share_gpu" if "--share_gpu" in probe.output else "")
    gate = common + (" --require_nvls" if multicast else "")
    return [
        Case("gpu", "abort", 4, f"{FOUR} {gate} --abort_every=3"),
        Case("gpu", "all", 4, f"--tp=2 --ep=2 {gate} --workload=all --sharing=all"),
        Case("gpu", "warm", 4, f"{FOUR} {gate} --workload=warm --abort_every=7"),
        Case("gpu", "kept", 4, f"{FOUR} {gate} --workload=kept --abort_every=7"),
        *controls("gpu", 2, f"--tp=2 --sharing=all {common}", multicast),
    ]


def switch_beside(tool: str) -> str:
    return str(Path(shutil.which(tool) or tool).absolute().with_name("cohort-switch"))


def switch_cases(tool: str) -> list[Case]:
    """Empty, once it has said why, where the switch cannot work."""
    trial = subprocess.run(
        [switch_beside(tool), "true"], capture_output=True, text=True, check=False
    )
    if "cannot work here" in trial.stderr:
        print(trial.stderr, end="", flush=True)
        return []
    layouts = [
        ("experts", 8, f"{EIGHT} --sharing=all"),
        ("abort", 4, f"--tp=4 --sharing=all {ATTACHED} --abort_every=3"),
        ("all", 4, "--tp=2 --ep=2 --sharing=all --workload=all"),
        ("warm", 4, f"{FOUR} --sharing=all --workload=warm --abort_every=5"),
        ("kept", 4, f"{FOUR} --sharing=all --workload=kept --abort_every=5"),
    ]
    cases = [
        Case("switch", name, ranks, f"{flags} --require_nvls") for name, ranks, flags in layouts
    ]
    # Before NCCL 2.28.7, two ranks would bind nothing.
    cases += controls("switch", 3, "--tp=3 --sharing=all", multicast=True)
    cases += [
        Case("switch", name, 8, f"{WIDE} {flags} --no_check_values", leak, skip_kernels=True)
        for name, flags, leak in [
            ("registered", "--workload=graphs,buffers,windows --require_nvls --abort_every=3", ""),
            ("leak-registration", "", "registration"),
        ]
    ]
    return [dataclasses.replace(case, cycles=SWITCH_CYCLES) for case in cases]


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text())) if path.exists() else {}


def run(case: Case, tool: str, simulator: str | None, reports: Path) -> Result:
    report = reports / f"{case.title}.json"
    pool = reports / f"{case.title}-pool.json"
    report.unlink(missing_ok=True)
    pool.unlink(missing_ok=True)
    program = [tool, *case.flags.split(), f"--cycles={case.cycles}", f"--json={report}"]
    program += [f"--junit={reports / case.title}.xml", f"--html={reports / case.title}.html"]
    if case.platform != "gpu":
        program.append("--backend=host" if case.platform == "host" else "--backend=nccl")
    command = ["mpirun", "--oversubscribe", "--bind-to", "none", "--timeout", str(TIME_LIMIT_S)]
    if not case.leak:
        command += ["-n", str(case.ranks), *program]
    else:
        if others := case.ranks - len(case.leakers):
            command += ["-n", str(others), *program, ":"]
        command += ["-n", str(len(case.leakers)), *program, f"--leak={case.leak}"]
    if case.platform.startswith("sim-"):
        version = case.platform.removeprefix("sim-")
        command = ["env", f"SIM_NCCL_VERSION={version}", str(SIMULATE), str(simulator), *command]
    elif case.platform == "switch":
        switch = [switch_beside(tool), f"--json={pool}"]
        switch = [*switch, "--skip_kernels"] if case.skip_kernels else [*STEERED, *switch]
        command = ["env", "NCCL_BUFFSIZE=262144", *switch, "--", *command]

    # Jobs that run side by side collide in shared memory unless each has a folder of its own.
    with tempfile.TemporaryDirectory(prefix="cohort-check.", dir="/dev/shm") as scratch:
        done = subprocess.run(
            command,
            env={
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,vader",
                "OMPI_MCA_odls_base_sigkill_timeout": "0",
                **os.environ,
                "TMPDIR": scratch,
                "OMPI_MCA_btl_vader_backing_directory": scratch,
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    output = f"$ {shlex.join(command)}\n{done.stdout}"
    return Result(done.returncode, output, read_json(report), read_json(pool))


def judge_pool(case: Case, pool: dict[str, Any]) -> str:
    """The switch's own account, which owes nothing to the ledger or the witness."""
    if case.leak in ("multicast", "registration"):
        return "" if pool["slots_left"] >= case.cycles else f"the pool shows no leak: {pool}"
    emptyings = 1 if case.name in ("warm", "kept") else case.cycles  # These end with the registry.
    if pool["objects_left"] or pool["times_emptied"] < emptyings:
        return f"the pool was not empty after each cycle, or at the end: {pool}"
    return ""


def judge(case: Case, result: Result) -> str:
    """Says what is wrong with a run, or nothing."""
    wanted = (1, "leak", case.cycles) if case.leak else (0, "clean", case.cycles)
    got = (result.status, result.report.get("verdict"), result.report.get("cycles"))
    if got != wanted:
        return f"status, verdict and cycles are {got}, not {wanted}"
    if case.leak:
        resource = NAMED_BY[case.leak][case.platform != "host"]
        blamed = {leak["resource"]: leak["ranks"] for leak in result.report["leaks"]}
        if blamed.get(resource) != case.leakers:
            return f"the report should name {resource} on ranks {case.leakers} alone: {blamed}"
    elif case.platform not in ("host", "gpu"):
        uncounted = [
            n for n, r in result.report["resources"].items() if r["state"] == "unavailable"
        ]
        if uncounted:
            return f"the witness did not count {', '.join(uncounted)}"
    return judge_pool(case, result.pool) if case.platform == "switch" else ""


def needs_a_closer_look(case: Case, result: Result) -> bool:
    """Whether a hurried run blames only what may be a neighbour's, or may yet settle."""
    blamed = {leak["resource"] for leak in result.report.get("leaks", [])}
    return not case.leak and bool(blamed) and blamed <= NOISY


def check_all(tool: str, simulator: str | None, reports: Path, only: str, on: list[str]) -> int:
    again: list[Case] = []

    def check(case: Case, hurried: bool = False) -> bool | None:
        """A hurried case runs beside others on the GPU, and gets no extra cycles."""
        start = time.monotonic()
        flags = case.flags + (" --extra_cycles=0" if hurried else "")
        result = run(dataclasses.replace(case, flags=flags), tool, simulator, reports)
        if hurried and needs_a_closer_look(case, result):
            print(f"to run again alone: {case.title}, {result.report['summary']}", flush=True)
            again.append(case)
            return None
        problem = judge(case, result)
        line = f"{case.title:<29} {time.monotonic() - start:5.1f} s  "
        if problem:
            print(f"FAILED {line}{problem}\n{result.output}", flush=True)
        else:
            print(f"passed {line}{result.report['summary']}", flush=True)
        return not problem

    def chosen(cases: list[Case]) -> list[Case]:
        return [case for case in cases if only in case.title and case.platform.split("-")[0] in on]

    on_gpu = chosen(gpu_cases(tool, reports)) if "gpu" in on else []
    on_switch = chosen(switch_cases(tool)) if "switch" in on else []
    if not on_gpu and not on_switch:
        print("Nothing below ran on real NCCL, which needs a GPU.", flush=True)
    others = chosen((simulator_cases() if simulator else []) + host_cases())
    cores = len(os.sched_getaffinity(0))
    with concurrent.futures.ThreadPoolExecutor(max(2, cores // 4)) as pool:
        outcomes = list(pool.map(check, others))
    # The controls come apart from the rest, since some of them make the GPU's memory grow.
    with concurrent.futures.ThreadPoolExecutor(max(1, cores // 2)) as pool:
        for leaks in (False, True):
            cases = [case for case in on_switch if bool(case.leak) == leaks]
            outcomes += pool.map(lambda case: check(case, hurried=True), cases)
    # One at a time, since each sees the whole GPU's memory.
    outcomes += [check(case) for case in again + on_gpu]
    passes = [outcome for outcome in outcomes if outcome is not None]
    print(f"{passes.count(True)} passed, {passes.count(False)} failed")
    return 0 if passes and all(passes) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tool",
        nargs="?",
        default=str(Path(__file__).absolute().parent / "bin/cohort-stress"),
        help="the path of cohort-stress, with cohort-switch beside it (default: a bundle's own)",
    )
    parser.add_argument(
        "--on", choices=PLATFORMS, action="append", help="runs only this platform; may be repeated"
    )
    parser.add_argument("--simulator", metavar="DIR", help="the simulator's libraries")
    parser.add_argument("--reports", metavar="DIR", help="keeps each run's JSON, JUnit and HTML")
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="runs cases with this in their name"
    )
    arguments = parser.parse_args()
    if os.geteuid() == 0:
        os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    with tempfile.TemporaryDirectory() as scratch:
        reports = Path(arguments.reports or scratch)
        reports.mkdir(parents=True, exist_ok=True)
        platforms = arguments.on or PLATFORMS
        return check_all(arguments.tool, arguments.simulator, reports, arguments.only, platforms)


if __name__ == "__main__":
    sys.exit(main())
