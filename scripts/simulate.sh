# shellcheck shell=bash
# ./run simulate [--changes] [SCENARIOS | --seed=SEED]: the protocol on a fake clock; see
# docs/internals.md.

kind=()
[[ ${1:-} != --changes ]] || { kind=(changes) && shift; }
[[ $# -le 1 && ${1:-1} =~ ^([1-9][0-9]{0,11}|--seed=[0-9]+)$ ]] ||
  die "simulate takes a number of scenarios, or --seed=SEED to replay one"
build //tests/coordination:simulate
simulate=${root:?}/bazel-bin/tests/coordination/simulate
[[ ${1:-} != --seed=* ]] || exec "$simulate" "${1#*=}" 1 "${kind[@]}"

# A share of the seeds for each core.
count=${1:-1000000}
share=$(((count + $(nproc) - 1) / $(nproc)))
for ((first = 0; first < count; first += share)); do
  echo "$first" $((count - first < share ? count - first : share)) "${kind[@]}"
done | xargs -P "$(nproc)" -L 1 "$simulate" || exit 1
