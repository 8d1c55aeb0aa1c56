# shellcheck shell=bash
# ./run docs-check [PYTEST OPTIONS]: checks the manual's examples, links and error texts. It reads the
# whole checkout, which a Bazel test cannot.

cd "${root:?}" || exit
report=$(mktemp)
trap 'rm -f "$report"' EXIT
status=0
PYTHONDONTWRITEBYTECODE=1 python3 -m pytest -q -p no:cacheprovider --rootdir=. --color=no \
  tests/docs/docs_test.py "$@" | tee "$report" || status=$?
count() { tail -n 1 "$report" | grep -oE "[0-9]+ $1" || echo "0 $1"; }
echo "$(count passed), $(count failed)"
exit "$status"
