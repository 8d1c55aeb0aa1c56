# shellcheck shell=bash
# ./run filter-check: checks the GoogleTest filters of all BUILD files against their programs' cases.

cd "${root:?}" || exit
python3 scripts/check_filters.py
