"""Importing this registers the torch.distributed backend "cohort". See docs/pytorch.md."""

import torch
import torch.distributed as dist

from cohort.torch import _wrappers
from cohort.torch._backend import NAME, create_backend, group_of, registry
from cohort.torch._mesh import device_mesh
from cohort.torch._teardown import Tracker, destroy, destroy_groups

__all__ = ["Tracker", "destroy", "destroy_groups", "device_mesh", "group_of", "registry"]

# Counting devices, unlike is_available, leaves CUDA fit for a fork.
dist.Backend.register_backend(
    NAME,
    create_backend,
    extended_api=True,
    devices=["cuda" if torch.cuda.device_count() else "cpu"],
)
_wrappers.install()
