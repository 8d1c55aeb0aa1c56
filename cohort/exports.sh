#!/usr/bin/env bash
# usage: exports.sh NM OUTPUT OBJECTS... [-- COMPANION OBJECTS...]
# Writes the version script of a shared library: the public symbols that its objects define, and
# under a private version just those others that its companion library needs.
set -euo pipefail
export LC_ALL=C
nm=$1 output=$2
shift 2
own=()
while (($#)) && [[ $1 != -- ]]; do
  own+=("$1")
  shift
done
companion=("${@:2}")

# symbols TYPES OBJECTS...: the global symbols whose type letter is one of TYPES.
symbols() {
  (($# > 1)) || return 0
  "$nm" --portability --extern-only "${@:2}" | awk -v types="^[$1]$" '$2 ~ types { print $1 }' | sort -u
}

# Of mangled names: the C API and namespace cohort, less its inner namespaces and hidden classes.
public=$(symbols TDBR "${own[@]}" | awk '/^cohort_/ || (/^_ZNK?6cohort/ &&
  !/^_ZNK?6cohort(8internal|3gpu|4nvls|7witness|[0-9]+[A-Za-z]+(4Impl|5State))/)')
private=$(comm -23 <(symbols U "${companion[@]}") <(symbols TDBRWVu "${companion[@]}") |
  comm -12 - <(symbols TDBRWVu "${own[@]}") | comm -23 - <(echo "$public"))

node() {
  echo "$1 {"
  [[ -z $2 ]] || printf '  global:\n    %s;\n' "${2//$'\n'/$';\n    '}"
  echo "$3};"
}
{
  node COHORT_0 "$public" $'  local: *;\n'
  [[ -z $private ]] || node COHORT_PRIVATE "$private" ""
} >"$output"
