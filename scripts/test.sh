# shellcheck shell=bash
# ./run test [BAZEL ARGUMENTS]: all tests unless targets are named, then a count of test cases.

cd "${root:?}" || exit
[[ " $* " == *" //"* ]] || set -- "$@" //...
events=$(mktemp)
trap 'rm -f "$events"' EXIT
status=0
bazel test --keep_going --build_event_json_file="$events" "$@" || status=$?
python3 scripts/count_tests.py "$events" "$status"
