#!/usr/bin/env bash
# usage: planted_test.sh FAULT=REPORT...
# The planted program must pass without a fault, and fail with each fault and its report.
set -euo pipefail
tests/support/launch.sh host 1 tests/support/planted
for control in "$@"; do
  if output=$(tests/support/launch.sh host 1 tests/support/planted "${control%%=*}" 2>&1) ||
    ! grep -q "${control#*=}" <<<"$output"; then
    printf '%s\n' "$output" "the planted fault went unnoticed: $control"
    exit 1
  fi
done
