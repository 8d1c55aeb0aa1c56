#!/usr/bin/env bash
# usage: launch.sh host|sim|gpu|switch RANKS [MPIRUN OPTIONS] PROGRAM [ARGUMENTS]
# Starts a test's ranks on this machine, apart from any other test's. RANKS 0 runs without mpirun.
# On the switch, COHORT_TEST_SWITCH_FLAGS go to cohort-switch.
# Run from a folder that holds tests/: the runfiles root, or a bundle.
set -euo pipefail
on=$1 ranks=$2
shift 2

# Parallel jobs collide in shared memory unless each has a folder of its own.
scratch=$(mktemp -d /dev/shm/cohort-test.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
export TMPDIR=$scratch OMPI_MCA_btl_vader_backing_directory=$scratch
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_plm=isolated COHORT_TEST_ON=$on
export OMPI_MCA_mpi_yield_when_idle=${OMPI_MCA_mpi_yield_when_idle:-1}
export PATH=${COHORT_TOOLCHAIN:+$COHORT_TOOLCHAIN/bin:}$PATH
# Abseil's headers poison parts of a Cord that its uninstrumented library then reads.
export ASAN_OPTIONS="allow_user_poisoning=0:${ASAN_OPTIONS:-}"
# GCC 12's runtime misreads a thread-local block that happens to start 16 bytes into a page, and the
# leak check then crashes (google/sanitizers#1322). Such blocks are still scanned, as the loader's.
export ASAN_OPTIONS="intercept_tls_get_addr=0:$ASAN_OPTIONS"
export LSAN_OPTIONS="suppressions='$PWD/tests/support/lsan.supp':print_suppressions=0:${LSAN_OPTIONS:-}"
export TSAN_OPTIONS="suppressions='$PWD/tests/support/tsan.supp':${TSAN_OPTIONS:-}"
export UBSAN_OPTIONS="print_stacktrace=1:${UBSAN_OPTIONS:-}"
unset TEST_PREMATURE_EXIT_FILE
if ((EUID == 0)); then
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi

command=("$@")
((ranks == 0)) || command=(mpirun --oversubscribe --bind-to none -n "$ranks" "$@")
case $on in
  host) export CUDA_VISIBLE_DEVICES= ;;
  sim) command=(tests/sim/simulate.sh "$PWD/tests/sim" "${command[@]}") ;;
  gpu) export LD_LIBRARY_PATH=${COHORT_LIBRARY_PATH:-${LD_LIBRARY_PATH:-}} ;;
  switch)
    export LD_LIBRARY_PATH=${COHORT_LIBRARY_PATH:-${LD_LIBRARY_PATH:-}}
    read -ra flags <<<"${COHORT_TEST_SWITCH_FLAGS:-}"
    command=(tools/cohort-switch "${flags[@]}" -- "${command[@]}")
    if ! said=$(tools/cohort-switch -- true 2>&1) && [[ $said == *"cannot work here"* ]]; then
      command=(env "COHORT_TEST_SKIP=$said" "$@") # One rank is enough to skip every case.
    fi
    ;;
  *) echo "launch.sh: unknown platform $on" >&2 && exit 2 ;;
esac
"${command[@]}"
