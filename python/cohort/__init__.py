"""Process groups that never leak, never hang and cycle fast. See docs/python.md.

Importing this package loads neither PyTorch nor MPI; cohort.torch and cohort.megatron do the first,
and mpi_bootstrap the second.
"""

from cohort._native import version
from cohort.bootstrap import Bootstrap, KeyValueStore, TorchStore, mpi_bootstrap, store_bootstrap
from cohort.errors import Code, DeadlineError, Error, StaleError
from cohort.group import Group, Receive, ReduceOp, Send
from cohort.layout import Layout, lane_of
from cohort.options import Backend, GroupOptions, GroupSpec, NvlsOptions, Options, Sharing
from cohort.registry import Attachment, Info, PendingReport, Registry, Staging, SymmetricBuffer
from cohort.report import Item, Outcome, Report, TeardownError
from cohort.witness import Witness

__all__ = [
    "Attachment",
    "Backend",
    "Bootstrap",
    "Code",
    "DeadlineError",
    "Error",
    "Group",
    "GroupOptions",
    "GroupSpec",
    "Info",
    "Item",
    "KeyValueStore",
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
    "lane_of",
    "mpi_bootstrap",
    "store_bootstrap",
    "version",
]
