# shellcheck shell=bash
# ./run campaign [SCENARIOS] [FLAGS]: seeded fault scenarios on the simulator; see docs/verification.md.

build //tests/campaign:campaign_test
cd "${root:?}/bazel-bin/tests/campaign/campaign_test.runfiles/cohort" || exit
PYTHONDONTWRITEBYTECODE=1 exec python3 -m tests.campaign.driver "$@"
