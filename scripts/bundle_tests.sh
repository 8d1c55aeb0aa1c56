#!/usr/bin/env bash
# usage: run-tests.sh [--list] [NAME...]
# Runs a bundle's GPU tests, or those whose label contains a NAME. Each may take TIMEOUT seconds
# (default 120). Their output is shown on failure, and kept in LOGS if that names a folder.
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
passed=0 failed=0 skipped=0 matched=0

# check LABEL [NAME=VALUE...] COMMAND...
check() {
  local label=$1 wanted=$((${#names[@]} == 0)) name log status verdict start=$SECONDS
  shift
  for name in "${names[@]}"; do
    [[ $label == *"$name"* ]] && wanted=1
  done
  ((wanted)) || return
  ((++matched))
  $list && echo "$label" && return
  name=${label#//}
  log=$logs/${name//[\/:]/_}.log
  GTEST_COLOR=no PY_COLORS=0 TEST_TMPDIR=$scratch XML_OUTPUT_FILE=$scratch/test.xml \
    timeout --kill-after=10 "${TIMEOUT:-120}" env "$@" >"$log" 2>&1 </dev/null
  status=$?
  if ((status != 0)); then
    verdict="FAILED with status $status"
    ((status == 124 || status == 137)) && verdict="TIMED OUT"
    ((++failed))
    tail -n 40 "$log"
  elif grep -qE '^\[  PASSED  \] 0 tests|^[0-9]+ skipped in ' "$log"; then
    verdict=skipped
    ((++skipped))
  else
    verdict=passed$(sed -n 's/^\[  SKIPPED \] \([0-9]*\) tests\?,.*/ with \1 cases skipped/p' "$log")
    ((++passed))
  fi
  echo "$label: $verdict after $((SECONDS - start)) s"
}

# TESTS

if ((matched == 0)); then
  echo "run-tests.sh: no test matches; --list shows them all" >&2
  exit 2
fi
$list && exit
((skipped == 0)) && skipped=
echo "$passed passed, $failed failed${skipped:+, $skipped skipped}"
((failed == 0))
