"""Today's reports have every field of the samples in v1/, with the same type.

The samples are real output, with long lists cut. cohort-stress's is checked in its own test.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.support.launch import launch

SAMPLES = {path.stem: path for path in sorted(Path("tests/compatibility/v1").glob("*.json"))}
# Objects whose keys are data, and depend on the run.
MAPS = {"facts", "setting", "figures", "comparisons"}
TYPES = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}
BENCH = "--repetitions=2 --burst=1 --budget=10ms --max_mib=1 --sides=cohort,raw-in-turn --tp=2"
# Where each runs, on how many ranks, and its exit status. {out} is the report's file.
COMMANDS = {
    "report": ("host", 2, 0, "{python} tests/compatibility/job.py {folder}"),
    "dump": ("host", 2, 0, "{python} tests/compatibility/job.py {folder}"),
    "forecast": ("host", 0, 0, "tools/cohort-plan --nodes=2 --tp=16 --report={out}"),
    "groups": ("host", 0, 0, "tools/cohort-plan --world=2 --tp=2 --json"),
    "checkup": ("host", 0, 0, "tools/cohort-doctor --json={out}"),
    "explanation": ("host", 0, 3, "tools/cohort-doctor --json={out} --explain {dumps}"),
    "watch": ("sim", 0, 1, "tools/cohort-watch --json={out} -- tests/watch/groups 10xself,self"),
    "bench": ("sim", 2, 0, "tools/cohort-bench --json={out} " + BENCH),
}


def produce(name, folder):
    on, ranks, status, line = COMMANDS[name]
    out = folder / f"{name}.json"
    words = []
    for word in line.split():
        if word == "{dumps}":
            words += sorted(Path("tests/tools/dumps_v1").glob("*.json"))
        else:
            words.append(word.format(python=sys.executable, folder=folder, out=out))
    result = launch(on, ranks, *words, env={"PYTHONPATH": "python", "COHORT_LIBRARY_DIR": "cohort"})
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(out.read_text() if out.exists() else result.stdout)


def fields(value, path=""):
    """Each field's path, and its path with its type unless it is null."""
    found = {path} if value is None else {path, f"{path}: {TYPES[type(value)]}"}
    if isinstance(value, list):
        return found.union(*(fields(item, path + "[]") for item in value))
    if isinstance(value, dict):
        is_map = path.rpartition(".")[2] in MAPS
        for key, item in value.items():
            found |= fields(item, f"{path}.{'*' if is_map else key}")
    return found


def missing(sample, report):
    return sorted(fields(sample) - fields(report))


@pytest.mark.parametrize("name", COMMANDS)
def test_no_field_has_gone(name, tmp_path):
    sample, report = json.loads(SAMPLES[name].read_text()), produce(name, tmp_path)
    assert report.get("format_version") == sample.get("format_version")
    assert missing(sample, report) == []


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ('"slots"', '"places"', [".items[].slots", ".items[].slots: number"]),
        ('"forced"', '"cause"', [".forced"]),
        ('"clean": true', '"clean": "yes"', [".clean: boolean"]),
        ('"clean"', '"added": 1, "clean"', []),
    ],
)
def test_a_removal_would_be_noticed_and_an_addition_passes(old, new, lost):
    text = SAMPLES["report"].read_text()
    assert old in text
    assert missing(json.loads(text), json.loads(text.replace(old, new))) == lost
