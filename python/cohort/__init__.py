"""Process groups that never leak, never hang and cycle fast. See docs/python.md.

Importing this package loads neither PyTorch nor MPI; cohort.torch and cohort.megatron do the first,
and mpi_bootstrap the second.
"""

from cohort._deadline import deadline
from cohort._native import version
from cohort.attachments import Attachment, Staging, SymmetricBuffer
from cohort.bootstrap import (
    Bootstrap,
    KeyValueStore,
    Launch,
    TorchStore,
    environment_bootstrap,
    join_bootstrap,
    mpi_bootstrap,
    store_bootstrap,
)
from cohort.change import Change
from cohort.errors import Code, DeadlineError, Error, StaleError
from cohort.events import Event
from cohort.group import Group, Receive, ReduceOp, Send
from cohort.layout import Layout, lane_of
from cohort.options import Backend, GroupOptions, GroupSpec, NvlsOptions, Options, Sharing
from cohort.registry import Info, PendingReport, Registry
from cohort.report import Item, Outcome, Report, TeardownError
from cohort.witness import Witness

__all__ = [
    "Attachment",
    "Backend",
    "Bootstrap",
    "Change",
    "Code",
    "DeadlineError",
    "Error",
    "Event",
    "Group",
    "GroupOptions",
    "GroupSpec",
    "Info",
    "Item",
    "KeyValueStore",
    "Launch",
    "Layout",
    "NvlsOptions",
    "Options",
    "Outcome",
    "PendingReport",
    "Receive",
    "ReduceOp",
    "Registry",
    "Report",
    "Send",
    "Sharing",
    "Staging",
    "StaleError",
    "SymmetricBuffer",
    "TeardownError",
    "TorchStore",
    "Witness",
    "deadline",
    "environment_bootstrap",
    "join_bootstrap",
    "lane_of",
    "mpi_bootstrap",
    "store_bootstrap",
    "version",
]
