#!/usr/bin/env bash
# usage: mpirun -n RANKS nodes.sh NODES COMMAND...
# Spreads a job's ranks in equal blocks over simulated nodes, which NCCL_HOSTID tells apart.
set -euo pipefail
nodes=${1:?usage: mpirun -n RANKS nodes.sh NODES COMMAND...}
shift
rank=${OMPI_COMM_WORLD_RANK:-$RANK} ranks=${OMPI_COMM_WORLD_SIZE:-$WORLD_SIZE}
each=$(((ranks + nodes - 1) / nodes))
export NCCL_HOSTID=node$((rank / each)) LOCAL_RANK=$((rank % each))
export OMPI_COMM_WORLD_LOCAL_RANK=$LOCAL_RANK
exec "$@"
