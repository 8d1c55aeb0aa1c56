"""cohort-bench's arithmetic and its conduct, on the simulator. No time is judged."""

import json
import shutil
import statistics
import sys
from collections import Counter

import pytest

from tests.support.launch import launch

BENCH = "tools/cohort-bench"
QUICK = ["--repetitions=2", "--burst=1", "--budget=10ms", "--max_mib=1"]


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "torch").mkdir()
    shutil.copy("tests/tools/bench/stand_in_torch.py", tmp_path / "torch/__init__.py")

    def run(on, ranks, *flags, **env):
        report = tmp_path / "bench.json"
        flags = [*QUICK, f"--json={report}", f"--python={sys.executable}", *flags]
        env = {"PYTHONPATH": str(tmp_path), "CALLS": str(tmp_path), **env}
        result = launch(on, ranks, BENCH, *flags, env=env)
        assert report.exists(), result.stderr
        return result, json.loads(report.read_text())["sections"]

    return run


def test_the_whole_table(bench, tmp_path):
    result, sections = bench("sim", 4, f"--trace={tmp_path}/trace.json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(sections) == ["planning", "cycles", "footprint", "collectives", "child", "overlap"]
    assert "tp 2, pp 2, cp 1, ep 1, etp 1" in result.stdout
    for section in sections.values():
        assert section["title"] in result.stdout
        assert section["comparisons"] and not section["failed"] and not section["skipped"]
        for figure in section["figures"].values():
            assert figure["median"] == pytest.approx(statistics.median(figure["samples"]))

    figures, ratios = sections["cycles"]["figures"], sections["cycles"]["comparisons"]
    assert len(ratios) == 17
    for name, ratio in ratios.items():
        above, below = (figures[side] for side in name.split(" / "))
        assert len(above["samples"]) == len(below["samples"]) == 2
        assert ratio["value"] == pytest.approx(above["median"] / below["median"])
        if "at_least" in ratio:
            assert (ratio["verdict"] == "met") == (ratio["value"] >= ratio["at_least"])
    assert ratios["pytorch / cohort"]["at_least"] == 3

    assert ratios["pytorch-async / reconfigure: kept layout, lanes at once"]["at_least"] == 20
    assert ratios["pytorch / warm"]["at_least"] == 10
    assert {"warm, lanes at once: use", "warm, traced: Initialize"} <= figures.keys()
    assert ratios["pytorch / kept: without the use"]["at_least"] == 200
    given_back = figures["sleep, by release: memory given back"]
    assert given_back["unit"] == "MiB" and given_back["median"] > 0
    assert len(figures["raw-in-turn: a second use"]["samples"]) == 2

    # All sides use the same 11 groups, in each of four cycles: warm-up, two timed, and footprint.
    # The side with async_op has no footprint, and logs beside the plain one.
    notes = "\n".join(sections["cycles"]["notes"])
    assert "raw NCCL, one call after another; groups 11, communicators 11" in notes
    assert "grouped calls; groups 11, communicators 5" in notes
    assert "within lanes; groups 11, communicators 5" in notes
    plain, split = (Counter((tmp_path / f"0.{x}").read_text().split()) for x in ("plain", "split"))
    assert plain == {"make": 7 * 20, "use": 4 * 11, "queue": 3 * 11, "destroy": 7 * 20}
    assert split == {"make": 4 * 11, "use": 4 * 11, "destroy": 4 * 11}
    assert sections["footprint"]["figures"]["pytorch-split: descriptors"]["median"] == 11

    assert len(sections["collectives"]["comparisons"]) == 2 * 4 * 3
    assert [it["at_least"] for it in sections["child"]["comparisons"].values()] == [0.98]
    for ratio in sections["collectives"]["comparisons"].values():
        assert ratio["interval"][0] <= ratio["value"] <= ratio["interval"][1]
    assert "NCCL_MAX_NCHANNELS is unset" in " ".join(sections["overlap"]["notes"])
    spans = {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    traced = {name.partition("traced: ")[2] for name in figures if "cohort, traced" in name}
    assert traced and traced <= spans


@pytest.mark.parametrize(
    ("env", "side", "why", "status"),
    [
        ({"FAULT": "raise"}, "pytorch", "rank 1: RuntimeError in use: connection reset", 3),
        ({"FAULT": "exit"}, "pytorch", "rank 1: the Python process has ended", 3),
        ({"FAULT": "hang"}, "pytorch", "rank 1: PyTorch did not answer", 3),
        ({"FAULT": "wrong"}, "pytorch", "rank 1: the all-reduces gave", 1),
        ({"SIM_FAULT": "call=ncclGetUniqueId,nth=1,action=hang"}, "raw-in-turn", "no end after", 3),
    ],
)
def test_a_failing_side_loses_no_other(bench, env, side, why, status):
    flags = ["--sections=cycles", f"--sides={side},raw-single", "--deadline=4s"]
    result, sections = bench("sim", 2, *flags, **env)
    assert result.returncode == status
    assert why in sections["cycles"]["failed"][side]
    assert len(sections["cycles"]["figures"]["raw-single"]["samples"]) == 2


def test_a_frozen_rank_ends_the_run_and_loses_no_earlier_section(bench):
    flags = ["--sections=planning,cycles", "--sides=pytorch", "--deadline=4s"]
    result, sections = bench("sim", 2, *flags, FAULT="freeze")
    assert result.returncode == 3
    assert "another rank is lost, frozen" in result.stderr
    assert list(sections) == ["planning"]


def test_a_stuck_driver_ends_the_run():
    stuck = {"SIM_FAULT": "call=cuInit,action=hang"}
    result = launch("sim", 0, BENCH, "--share_gpu", "--deadline=1s", env=stuck)
    assert result.returncode == 3
    assert "Opening the GPUs did not return" in result.stderr


@pytest.mark.parametrize(
    ("flags", "why"), [([], "No module named 'torch'"), (["--python=./none"], "cannot run ./none")]
)
def test_pytorch_is_skipped_with_the_reason(bench, flags, why):
    flags = ["--sections=cycles", "--sides=cohort,pytorch", *flags]
    result, sections = bench("sim", 2, *flags, PYTHONPATH="")
    assert result.returncode == 0
    assert why in sections["cycles"]["skipped"]["pytorch"]
    assert "cohort" in sections["cycles"]["figures"]


def test_overlap_shows_channels_that_nccls_file_sets(bench, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_MAX_NCHANNELS=1\n")
    _, sections = bench("sim", 2, "--sections=overlap", NCCL_CONF_FILE=f"{tmp_path}/nccl.conf")
    assert "NCCL_MAX_NCHANNELS is 1." in " ".join(sections["overlap"]["notes"])


def test_planning_needs_no_gpu(bench):
    result, sections = bench("host", 0, "--sections=planning")
    assert result.returncode == 0
    assert 0 < sections["planning"]["figures"]["memory"]["median"] < 1024
    result, sections = bench("host", 0)
    assert result.returncode == 3
    assert list(sections) == ["planning", "gpu"]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--sides=cohrt"], "cohort"),
        (["--sections="], "--sections is empty"),
        (["--tp=3"], "dense-size"),
        (["--sharing=all"], "--sides=sharing-all"),
        (["--json=missing/bench.json"], "missing"),
        (["--sections=planning", "--trace=-"], "--trace needs"),
    ],
)
def test_bad_usage(flags, why):
    result = launch("host", 0, BENCH, *flags)
    assert result.returncode == 2
    assert why in result.stderr


def test_more_ranks_than_gpus():
    result = launch("sim", 2, BENCH, env={"SIM_GPUS": "1"})
    assert result.returncode == 2
    assert "--share_gpu" in result.stderr


@pytest.mark.parametrize(
    ("flag", "why"), [("--sections=cycles", "disagree on sections"), ("--nonsense", "--nonsense")]
)
def test_ranks_that_differ_say_so(flag, why):
    second = [":", "-n", 1, BENCH, flag]
    quick_end = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
    result = launch("host", 1, BENCH, "--sections=planning", *second, env=quick_end)
    assert result.returncode == 2
    assert why in result.stderr
