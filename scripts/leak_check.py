#!/usr/bin/env python3
"""Runs cohort-stress over layouts, backends and workloads, and over leaks that it must catch."""

import argparse
import concurrent.futures
import dataclasses
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SIMULATE = Path(__file__).absolute().parent.parent / "tests/sim/simulate.sh"
CYCLES = 20  # Within which a leak must be named.
TIME_LIMIT_S = 600
FOUR = "--tp=2 --pp=2 --etp=1"
EIGHT = f"{FOUR} --ep=2"
# The resource that must name each kind of leak, on the host backend and on NCCL.
NAMED_BY = {
    "communicator": ("mpi_communicators", "threads"),
    "multicast": (None, "multicast_bindings"),
    "memory": ("heap_bytes", "device_allocation_bytes"),
    "heap": ("heap_bytes", "heap_bytes"),
    "fd": ("descriptors", "descriptors"),
    "thread": ("threads", "threads"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """One run. With `leak`, its last rank leaks, and that must be the verdict."""

    platform: str  # "host", "gpu" or "sim-VERSION".
    name: str
    ranks: int
    flags: str
    leak: str = ""
    cycles: int = CYCLES

    @property
    def title(self) -> str:
        return f"{self.platform}-{self.name}"


@dataclasses.dataclass(frozen=True)
class Result:
    status: int
    output: str
    report: dict[str, Any]


def controls(platform: str, ranks: int, flags: str, multicast: bool) -> list[Case]:
    kinds = [kind for kind in NAMED_BY if multicast or kind != "multicast"]
    return [Case(platform, f"leak-{kind}", ranks, flags, leak=kind) for kind in kinds]


def host_cases() -> list[Case]:
    return [
        Case("host", "plain", 4, FOUR, cycles=200),
        Case("host", "experts", 8, f"{EIGHT} --workload=all"),
        Case("host", "context", 6, "--cp=3 --pp=2 --sharing=none --abort_every=3 --cpu_twins"),
        Case("host", "idle", 4, f"{FOUR} --workload=reconfigure,background --keep_idle=4"),
        *controls("host", 2, "--tp=2", multicast=False),
    ]


def simulator_cases() -> list[Case]:
    nvls = "--require_nvls --nvls_kib=1024"
    attached = "--workload=graphs,buffers,windows,symmetric,staging"
    return [
        Case("sim-2.28.9", "experts", 8, f"{EIGHT} {nvls}"),
        Case("sim-2.28.9", "abort", 4, f"--tp=4 {nvls} {attached} --abort_every=3"),
        Case("sim-2.27.7", "all", 4, f"--tp=4 {nvls} --workload=all --sharing=all"),
        Case("sim-2.29.7", "all", 4, f"{FOUR} {nvls} --workload=all"),
        Case("sim-2.31.2", "nonblocking", 4, f"--ep=2 {nvls} --nonblocking --workload=background"),
        Case(
            "sim-2.32.3", "idle", 4, f"{FOUR} {nvls} --workload=reconfigure,suspend --keep_idle=4"
        ),
        Case("sim-2.32.3", "few-slots", 4, f"{FOUR} {nvls} --nvls_slots=2"),
        *controls("sim-2.28.9", 2, "--tp=2 --sharing=all --nvls_kib=1024", multicast=True),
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
        *controls("gpu", 2, f"--tp=2 --sharing=all {common}", multicast),
    ]


def run(case: Case, tool: str, simulator: str | None, reports: Path) -> Result:
    report = reports / f"{case.title}.json"
    report.unlink(missing_ok=True)
    program = [tool, *case.flags.split(), f"--cycles={case.cycles}", f"--json={report}"]
    program += [f"--junit={reports / case.title}.xml", f"--html={reports / case.title}.html"]
    if case.platform != "gpu":
        program.append("--backend=host" if case.platform == "host" else "--backend=nccl")
    command = ["mpirun", "--oversubscribe", "--bind-to", "none", "--timeout", str(TIME_LIMIT_S)]
    if case.leak:
        command += ["-n", str(case.ranks - 1), *program, ":", "-n", "1", *program]
        command.append(f"--leak={case.leak}")
    else:
        command += ["-n", str(case.ranks), *program]
    if case.platform.startswith("sim-"):
        version = case.platform.removeprefix("sim-")
        command = ["env", f"SIM_NCCL_VERSION={version}", str(SIMULATE), str(simulator), *command]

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
    contents = json.loads(report.read_text()) if report.exists() else {}
    return Result(done.returncode, f"$ {shlex.join(command)}\n{done.stdout}", contents)


def judge(case: Case, result: Result) -> str:
    """Says what is wrong with a run, or nothing."""
    wanted = (1, "leak", case.cycles) if case.leak else (0, "clean", case.cycles)
    got = (result.status, result.report.get("verdict"), result.report.get("cycles"))
    if got != wanted:
        return f"status, verdict and cycles are {got}, not {wanted}"
    if case.leak:
        resource = NAMED_BY[case.leak][case.platform != "host"]
        blamed = {leak["resource"]: leak["ranks"] for leak in result.report["leaks"]}
        if blamed.get(resource) != [case.ranks - 1]:
            return f"the report should name {resource} on rank {case.ranks - 1} alone: {blamed}"
    elif case.platform.startswith("sim-"):
        uncounted = [
            n for n, r in result.report["resources"].items() if r["state"] == "unavailable"
        ]
        if uncounted:
            return f"the witness did not count {', '.join(uncounted)}"
    return ""


def check_all(tool: str, simulator: str | None, reports: Path, only: str) -> int:
    def check(case: Case) -> bool:
        start = time.monotonic()
        result = run(case, tool, simulator, reports)
        problem = judge(case, result)
        line = f"{case.title:<29} {time.monotonic() - start:5.1f} s  "
        if problem:
            print(f"FAILED {line}{problem}\n{result.output}", flush=True)
        else:
            print(f"passed {line}{result.report['summary']}", flush=True)
        return not problem

    def chosen(cases: list[Case]) -> list[Case]:
        return [case for case in cases if only in case.title]

    on_gpu = gpu_cases(tool, reports)
    if not on_gpu:
        print("There is no GPU here, so nothing below ran on real NCCL.", flush=True)
    others = chosen((simulator_cases() if simulator else []) + host_cases())
    with concurrent.futures.ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) // 4)) as pool:
        passes = list(pool.map(check, others))
    # One at a time, since each sees the whole GPU's memory.
    passes += [check(case) for case in chosen(on_gpu)]
    print(f"{passes.count(True)} passed, {passes.count(False)} failed")
    return 0 if passes and all(passes) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", help="the path of cohort-stress")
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
        return check_all(arguments.tool, arguments.simulator, reports, arguments.only)


if __name__ == "__main__":
    sys.exit(main())
