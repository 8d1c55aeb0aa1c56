# shellcheck shell=bash
# ./run bootstrap-bench [NODES]: the lifecycle over MPI and on each store, on simulated nodes of 8.

[[ $# -le 1 && ${1:-8} =~ ^[1-9][0-9]?$ ]] || die "bootstrap-bench takes a number of nodes, such as 8"
nodes=${1:-8}
build //tests/pg/store:timing
cd "${root:?}/bazel-bin/tests/pg/store/timing.runfiles/cohort" || exit
exec tests/support/launch.sh sim $((8 * nodes)) tests/sim/nodes.sh "$nodes" tests/pg/store/timing
