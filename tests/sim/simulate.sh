#!/usr/bin/env bash
# usage: simulate.sh LIBDIR COMMAND...
# Runs a command with the stand-ins in LIBDIR in place of NCCL, the CUDA driver and CUPTI.
set -euo pipefail
if (($# < 2)) || [[ ! -e $1/libcuda.so.1 ]]; then
  echo "usage: simulate.sh LIBDIR COMMAND...  (LIBDIR holds //tests/sim:libraries)" >&2
  exit 2
fi
libraries=$(cd "$1" && pwd)
shift

SIM_STATE=$(mktemp -d /dev/shm/cohort-sim.XXXXXX)
trap 'rm -rf "$SIM_STATE"' EXIT
export SIM_STATE LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
unset CUDA_VISIBLE_DEVICES # It names this machine's GPUs, not the simulated ones.
echo "note: these results come from the simulator (NCCL ${SIM_NCCL_VERSION:-2.28.9}), not from a GPU" >&2

# Bash would have a background command ignore these two signals, and read no input.
env --default-signal=INT,QUIT "$@" <&0 &
child=$!
for signal in HUP INT QUIT TERM USR1 USR2; do
  # shellcheck disable=SC2064
  trap "interrupted=1; kill -s $signal $child 2>/dev/null || true" "$signal"
done
interrupted=1
while ((interrupted)); do
  interrupted=0 status=0
  wait "$child" || status=$?
done
exit "$status"
