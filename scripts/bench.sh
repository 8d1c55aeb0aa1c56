# shellcheck shell=bash
# ./run bench [--switch] [-n RANKS] [FLAGS]: builds cohort-bench and runs it under mpirun, on 4 ranks by default.

ranks=4 under=()
if [[ ${1:-} == --switch ]]; then
  build //tools:cohort-switch
  under=("${root:?}/bazel-bin/tools/cohort-switch" --)
  shift
fi
if [[ ${1:-} == -n ]]; then
  [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "-n needs a number of ranks, as in: ./run bench -n 8"
  ranks=$2
  shift 2
fi
build //tools:cohort-bench
# The toolchain's own Python, now first on the PATH, has no PyTorch.
python=$(PATH=${PATH#*:} command -v python3 || echo python3)
# One machine needs no network, and Open MPI complains of each whose libraries are missing.
export OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader}
exec "${under[@]}" mpirun --oversubscribe --bind-to none -n "$ranks" \
  "${root:?}/bazel-bin/tools/cohort-bench" --python="$python" "$@"
