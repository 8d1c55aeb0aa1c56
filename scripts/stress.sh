# shellcheck shell=bash
# ./run stress [-n RANKS] [FLAGS]: builds cohort-stress and runs it on this machine.

ranks=''
flags=()
while (($#)); do
  if [[ $1 == -n || $1 == -np ]]; then
    [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "$1 needs a number of ranks, as in: ./run stress -n 8 --tp=2"
    ranks=$2
    shift
  else
    flags+=("$1")
  fi
  shift
done

visible_gpus() {
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]'
  else
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU'
  fi
}

# Whether a flag may choose a layout, which has too many spellings to list.
layout_given() {
  local flag others='abort|backend|cycles|deadline|dump|html|json|junit|keep|leak|nonblocking|nvls'
  for flag in "${flags[@]}"; do
    [[ $flag != --* || $flag =~ ^--($others|require|shar|trace|workload) ]] || return 0
  done
  return 1
}

# Without -n: 4 ranks on whatever there is, and a layout with tensor and pipeline groups.
if [[ -z $ranks ]]; then
  ranks=4
  layout_given || flags=(--tp=2 --pp=2 --etp=1 "${flags[@]}")
  gpus=$(visible_gpus) || true
  ((gpus == 0 || gpus >= ranks)) || flags=(--share_gpu "${flags[@]}")
fi

build //tools:cohort-stress
exec "${root:?}/tools/stress/launch.sh" "$ranks" "$root/bazel-bin/tools/cohort-stress" "${flags[@]}"
