#!/usr/bin/env bash
# usage: wheel.sh DIR. Builds the Python wheel into DIR and prints its path.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
(($# == 1)) || die "usage: scripts/wheel.sh DIR"
output=$(realpath -m "$1")
activate_toolchain
cd "$root"
bazel build --show_result=0 --noshow_progress --ui_event_filters=-info \
  //cohort:libcohort.so //cohort:libcohort_mpi.so //tools:cohort-{doctor,plan,stress,watch} \
  //tests/sim:libraries >&2
# pip's build environment is for another Python than the toolchain's.
env -u PYTHONPATH python3 -B scripts/make_wheel.py "$output"
