#!/usr/bin/env bash
# usage: pytest.sh FILE [PYTEST OPTIONS], from the runfiles root.
export PATH=${COHORT_TOOLCHAIN:+$COHORT_TOOLCHAIN/bin:}$PATH PYTHONDONTWRITEBYTECODE=1
exec python3 -m pytest -q -p no:cacheprovider --rootdir=. --basetemp="${TEST_TMPDIR:?}/pytest" \
  --junitxml="${XML_OUTPUT_FILE:?}" "$@"
