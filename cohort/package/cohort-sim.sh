#!/usr/bin/env bash
# cohort-sim, as the package installs it. The simulator is in ../lib/cohort/sim.
set -euo pipefail

usage() {
  cat <<'END'
Usage: cohort-sim [--] COMMAND...

Runs a command, launcher included, with a simulator in place of NCCL, the CUDA driver, CUPTI and
NVML, as on nodes of 8 GPUs with an NVSwitch. It needs no GPU, and runs no kernels. Exit status: the
command's, or 2 for bad usage.

Settings, in the environment (simulator.md has all):
  SIM_NVLS_SLOTS    multicast slots on each node (default 128)
  SIM_NCCL_VERSION  the NCCL to behave like (default 2.28.9)
  SIM_FAULT         calls that fail or hang, such as call=ncclCommDestroy,ranks=1,action=hang

Examples:
  cohort-sim -- torchrun --nproc-per-node=4 --no-python cohort-stress --tp=2
  cohort-sim -- mpirun -n 4 cohort-watch -- ./trainer
END
}

case ${1:-} in
  -h | --help) usage && exit ;;
  --version) echo "cohort-sim @VERSION@" && exit ;;
  --) shift ;;
  -*) echo "cohort-sim: unknown flag $1; see --help" >&2 && exit 2 ;;
esac
(($#)) || { echo "cohort-sim: name a command to run; see --help" >&2 && exit 2; }
simulator=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../lib/cohort/sim
exec "$BASH" "$simulator/simulate.sh" "$simulator" "$@"
