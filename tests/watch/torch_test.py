"""cohort-watch around torchrun, on real NCCL."""

import json
import sys

import pytest

from tests.support.launch import launch


@pytest.mark.parametrize(("flags", "verdict"), [(["--forget"], "leak"), ([], "clean")])
def test_subgroups(tmp_path, flags, verdict):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    path = tmp_path / "watch.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job = [*torchrun, "--local_addr=127.0.0.1", "--nproc_per_node=2", "tests/watch/torch_groups.py"]
    result = launch("gpu", 0, "tools/cohort-watch", f"--json={path}", "--", *job, *flags)
    print(result.stderr)
    report = json.loads(path.read_text())
    assert (report["program_status"], report["verdict"]) == (0, verdict)
    assert result.returncode == (1 if flags else 0)
    assert result.stdout.count("finished") == 2
    ranks = [process for process in report["processes"] if process["rank"] is not None]
    assert len(ranks) == 2
    for process in ranks:
        assert process["communicators_made"] == 27
        assert process["judged_over"]
        assert process["resources"]["driver_memory_bytes"]["peak"] > 0
        growing = {finding["resource"] for finding in process["findings"]}
        assert growing >= {"communicators", "driver_memory_bytes"} if flags else not growing
