# shellcheck shell=bash
# ./run leak-check [--reports=DIR] [--only=TEXT] [--on=PLATFORM]: see docs/leak-gate.md.

build //tools:cohort-stress //tools:cohort-switch //tests/sim:libraries
exec python3 "${root:?}/scripts/leak_check.py" "$root/bazel-bin/tools/cohort-stress" \
  --simulator="$root/bazel-bin/tests/sim" "$@"
