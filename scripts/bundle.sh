# shellcheck shell=bash
# ./run bundle DIR: libraries, tools, examples and GPU tests, for a machine without Bazel.

# shellcheck source=scripts/assemble.sh
source "${root:?}/scripts/assemble.sh"
[[ $# == 1 && $1 != -* ]] || die "usage: ./run bundle DIR"
if [[ -e $1 && ! -e $1/.cohort-bundle && -n $(ls -A "$1") ]]; then
  die "$1 is not empty and holds no bundle; name a new folder"
fi
assemble bundle "$1" \
  "kind(cc_binary, //examples/...) + attr(tags, '[\[ ](gpu|switch)[,\]]', kind(sh_test, //tests/...))"
