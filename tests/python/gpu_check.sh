#!/usr/bin/env bash
# usage: gpu_check.sh WHEEL [STAGE...]
# Compares the cohort backend with PyTorch's NCCL backend under torchrun, in under 240 s. It needs a
# GPU, PyTorch, setuptools and g++, but no network, Bazel or MPI. The stages are collectives, cycles
# (with its baseline), training, lifecycle, differential and faults; each runs whatever became of the
# others.
set -uo pipefail
[[ -f ${1:-} ]] || { echo "usage: gpu_check.sh WHEEL [STAGE...]" >&2 && exit 2; }
wheel=$1 here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
shift
stages=("$@")
(($#)) || stages=(collectives cycles training lifecycle differential faults)
python=${PYTHON:-python3} budget=${GPU_CHECK_SECONDS:-235}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONDONTWRITEBYTECODE=1
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo NCCL_DEBUG=${NCCL_DEBUG:-WARN}
passed=0 failed=0 port=$((20000 + $$ % 9000))

verdict() {
  if (($2 == 0)); then ((++passed)); else ((++failed)); fi
  echo "== $1: status $2, at $SECONDS s"
}

# stage NAME RANKS SECONDS: shortly before the limit, ranks print their stacks and exit.
stage() {
  local limit=$(($3 < budget - SECONDS ? $3 : budget - SECONDS))
  echo "== $1 on $2 ranks, within $limit s"
  ((limit >= 10)) && timeout --kill-after=2 "$limit" "$python" -m torch.distributed.run \
    --nproc-per-node="$2" --master-addr=127.0.0.1 --master-port=$((++port)) \
    "$here/gpu_check.py" "$1" $((limit - 5)) "$work" 2>&1
  verdict "$1" $?
}

# Without pip, or without its wheel package, setuptools alone can do the same.
install=("$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target)
build_backend() {
  timeout 70 "${install[@]}" "$work/site" "$work/site/cohort/backend" ||
    (cd "$work/site/cohort/backend" && timeout 50 "$python" setup.py -q build_ext -b "$work/site")
}
"${install[@]}" "$work/site" "$wheel" || "$python" -m zipfile -e "$wheel" "$work/site"
build_backend >"$work/build.log" 2>&1 &
builder=$!
[[ " ${stages[*]} " == *" cycles "* ]] && stage baseline 4 45
wait "$builder"
built=$?
((built == 0)) || grep -E -m 30 'rror|fatal' "$work/build.log" || tail -n 30 "$work/build.log"
verdict build "$built"

for name in "${stages[@]}"; do
  ((built == 0)) || break
  case $name in
    collectives) stage collectives 4 35 ;;
    cycles) stage cycles 4 50 ;;
    training) stage training 2 35 ;;
    lifecycle) stage lifecycle 2 25 ;;
    differential) stage differential 2 60 ;;
    faults) stage faults 2 40 ;;
    *) verdict "unknown stage $name" 2 ;;
  esac
done
echo "$passed passed, $failed failed"
((failed == 0))
