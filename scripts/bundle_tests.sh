#!/usr/bin/env bash
# usage: run-tests.sh [--list] [NAME...]
# Runs a bundle's GPU tests, or those whose label contains a NAME. Each may take TIMEOUT seconds
# (default 120), and JOBS of them (default 1) run side by side.
# Their output is shown on failure, and kept in LOGS if that names a folder.
set -uo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
logs=$(realpath -m "${LOGS:-$scratch}")
mkdir -p "$logs" && cd "$(dirname "${BASH_SOURCE[0]}")" || exit
list=false
if [[ ${1:-} == --list ]]; then
  list=true
  shift
fi
names=("$@")
jobs=${JOBS:-1} matched=0
if [[ ! $jobs =~ ^[1-9][0-9]{0,3}$ ]]; then
  echo "run-tests.sh: JOBS is \"$jobs\", and not a number from 1 to 9999" >&2
  exit 2
fi

# run FOLDER LABEL [NAME=VALUE...] COMMAND...: leaves a file in FOLDER that is named for the outcome.
run() {
  local folder=$1 label=$2 name=${2#//} log status outcome=passed verdict said='' start=$SECONDS
  shift 2
  log=$logs/${name//[\/:]/_}.log
  GTEST_COLOR=no PY_COLORS=0 TEST_TMPDIR=$folder XML_OUTPUT_FILE=$folder/test.xml \
    timeout --kill-after=10 "${TIMEOUT:-120}" env "$@" >"$log" 2>&1 </dev/null &
  trap 'kill $!' TERM
  wait $!
  status=$?
  if ((status != 0)); then
    outcome=failed verdict="FAILED with status $status"
    ((status == 124 || status == 137)) && verdict="TIMED OUT"
    said=$(tail -n 40 "$log")$'\n'
  elif grep -qE '^\[  PASSED  \] 0 tests|^[0-9]+ skipped in ' "$log"; then
    outcome=skipped verdict=skipped
  else
    verdict=passed$(sed -n 's/^\[  SKIPPED \] \([0-9]*\) tests\?,.*/ with \1 cases skipped/p' "$log")
  fi
  touch "$folder/$outcome"
  echo "$said$label: $verdict after $((SECONDS - start)) s"
}

# check LABEL [NAME=VALUE...] COMMAND...
check() {
  local label=$1 wanted=$((${#names[@]} == 0)) name
  for name in "${names[@]}"; do
    [[ $label == *"$name"* ]] && wanted=1
  done
  ((wanted)) || return
  ((++matched))
  $list && echo "$label" && return
  while (($(jobs -pr | wc -l) >= jobs)); do wait -n; done
  mkdir "$scratch/$matched"
  run "$scratch/$matched" "$@" &
}

count() { find "$scratch" -mindepth 2 -maxdepth 2 -name "$1" | wc -l; }

# shellcheck disable=SC2046
trap 'kill $(jobs -pr) 2>/dev/null; wait; exit 130' INT TERM

# TESTS

if ((matched == 0)); then
  echo "run-tests.sh: no test matches; --list shows them all" >&2
  exit 2
fi
$list && exit
wait
passed=$(count passed) skipped=$(count skipped)
failed=$((matched - passed - skipped))
((skipped == 0)) && skipped=
echo "$passed passed, $failed failed${skipped:+, $skipped skipped}"
((failed == 0))
