"""A rank of a small job. Rank 0 writes its dump and its report into the folder that is named."""

import sys
from array import array
from pathlib import Path

import cohort

with cohort.Registry(cohort.mpi_bootstrap(), cohort.Options(backend="host")) as registry:
    registry.initialize(cohort.Layout(pp=2))
    group, data = registry.find("pp"), array("f", [1.0])
    group.all_reduce(data)
    if group.rank == 0:
        group.send(data, 1)
        Path(sys.argv[1], "dump.json").write_text(registry.dump())
    else:
        group.receive(data, 0)
    report = registry.destroy()
    if group.rank == 0:
        Path(sys.argv[1], "report.json").write_text(report.to_json())
