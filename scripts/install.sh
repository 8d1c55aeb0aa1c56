# shellcheck shell=bash
# ./run install PREFIX: the libraries, headers and tools.

# shellcheck source=scripts/assemble.sh
source "${root:?}/scripts/assemble.sh"
[[ $# == 1 && -n $1 && $1 != -* ]] || die "usage: ./run install PREFIX"
assemble install "$1"
echo "installed Cohort in $1"
