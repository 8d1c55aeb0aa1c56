"""Reading flight records, with PyTorch's own analyzer too."""

import pickle

import pytest
import torch


def dump(**arguments):
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace(**arguments))


def analyze(folder):
    """The collectives that torchfrtrace matches in a folder of dumps, and those that it cannot."""
    reason = "conda-forge's PyTorch 2.9 has no torchfrtrace"
    tool = pytest.importorskip("torch.distributed.flight_recorder.fr_trace", reason=reason)
    from torch.distributed.flight_recorder.components import utils

    vars(utils).setdefault("tabulate", repr)  # It only draws tables.
    arguments = tool.JobConfig().parse_args([str(folder)])
    dumps, version = tool.read_dir(arguments)
    found = tool.build_db(dict(sorted(dumps.items())), arguments, version).collectives
    faulty = [it for it in found if it.missing_ranks or not it.pass_check]
    return [it for it in found if it not in faulty], faulty
