"""An init/destroy loop, as a user would write it. Run it under mpirun on four ranks."""

from array import array

import cohort

with cohort.Registry(cohort.mpi_bootstrap(), cohort.Options(backend="host")) as registry:
    for _ in range(3):
        registry.initialize(cohort.Layout(tp=2))
        count = array("i", [1])
        registry.find("dp").all_reduce(count)
        assert count[0] == 2
        registry.destroy().check()
