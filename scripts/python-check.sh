# shellcheck shell=bash
# ./run python-check: installs the Python package with pip as users would, outside the checkout, and
# tests it and its torch.distributed backend on the newest and the oldest PyTorch, for the CPU.

cd "${root:?}" || exit
pytorch=$(conda_prefix pytorch) && oldest=$(conda_prefix pytorch-oldest) || exit
work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
export PYTHONDONTWRITEBYTECODE=1 PIP_NO_INDEX=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
export PYTEST_ADDOPTS='-q --color=no --tb=short -p no:cacheprovider'
unset PYTHONPATH COHORT_LIBRARY_DIR

build //tests/sim:libraries //tests/pg/store:transport //tests/pg/store:forked
wheel=$(scripts/wheel.sh "$work") || exit 3
mkdir -p "$work/tests/sim"
cp -r tests/support tests/python "$work/tests"
cp -L tests/sim/simulate.sh bazel-bin/tests/sim/lib*.so.*[0-9] "$work/tests/sim"
# A repository of the working tree, so that what is not yet committed is checked too.
git init --quiet "$work/clone"
git ls-files -z --cached --others --exclude-standard |
  tar --create --null --ignore-failed-read --files-from=- | tar --extract --directory="$work/clone"
cd "$work" || exit
git -C clone add --all
git -C clone -c user.name=check -c user.email=check@localhost -c commit.gpgsign=false \
  commit --quiet --no-verify --message=Snapshot
for name in wheel git; do
  "$pytorch/bin/python" -m venv --system-site-packages --without-pip "$name"
done
"$oldest/bin/python" -m venv --system-site-packages --without-pip oldest

launch() { timeout 400 tests/support/launch.sh "$@"; }

# install_and_cycle ENVIRONMENT SOURCE
install_and_cycle() {
  "$1/bin/python" -m pip install "$2" && launch host 4 "$1/bin/python" tests/python/cycles.py
}

# build_backend ENVIRONMENT
build_backend() {
  "$1/bin/python" -m pip install --no-build-isolation "$1"/lib/python3.??/site-packages/cohort/backend
}

# suite ENVIRONMENT host|sim RANKS FILE: every rank runs the file, and stops at its first failure.
suite() {
  launch "$2" "$3" "$1/bin/python" -m pytest -x "tests/python/$4"
}

under_torchrun() {
  launch sim 0 wheel/bin/python -m torch.distributed.run --nproc-per-node=4 --rdzv-backend=c10d \
    --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -m -- pytest -x "tests/python/$1"
}

# on_tcp_store PROGRAM FILTER: the C++ tests of stores, on PyTorch's.
on_tcp_store() {
  launch sim 0 wheel/bin/python tests/python/store_relay.py \
    "$root/bazel-bin/tests/pg/store/$1" --gtest_brief --gtest_filter="$2"
}

# The wheel alone, with no MPI on any path, runs the main job and catches a leak.
tools_from_wheel() {
  local run=(timeout 300 env -u LD_LIBRARY_PATH PATH="$work/wheel/bin:/usr/bin:/bin" cohort-sim --
    python -m torch.distributed.run --nproc-per-node=4 --rdzv-backend=c10d
    --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --no-python cohort-stress --nvls_kib=1)
  "${run[@]}" --tp=2 --pp=2 --etp=1 --cycles=5 --json=clean.json &&
    grep '"verdict": "clean"' clean.json &&
    ! "${run[@]}" --cycles=20 --extra_cycles=0 --leak=multicast --json=leak.json &&
    grep '"verdict": "leak"' leak.json &&
    for tool in doctor plan watch; do "wheel/bin/cohort-$tool" --version || return; done
}

# Leaves the output and the status of a check in files, so that it can run beside another.
check() {
  local status=0 start=$SECONDS
  "${@:2}" >"$1.log" 2>&1 || status=$?
  echo "$status $((SECONDS - start))" >"$1.status"
}

check from-wheel install_and_cycle wheel "$wheel"
check oldest-from-wheel install_and_cycle oldest "$wheel"
{
  check backend-build build_backend wheel
  check oldest-backend-build build_backend oldest
} &
check from-git install_and_cycle git "git+file://$work/clone"
check stores on_tcp_store transport 'StoreTest.*:AnyStore.*:-*Overflow'
check store-recovery on_tcp_store forked 'RecoveryTest.*:Joins.AJob*'
check package suite wheel host 0 package_test.py
check meshes suite wheel host 0 mesh_test.py
check registry-on-host suite wheel host 4 registry_test.py
check registry-on-simulator suite wheel sim 4 registry_test.py
wait
# These mostly wait, so they run beside the rest.
{
  check faults suite wheel sim 0 faults_test.py
  check oldest-faults suite oldest sim 0 faults_test.py
  check worlds suite wheel sim 0 worlds_test.py
  check oldest-worlds suite oldest sim 0 worlds_test.py
  check changes suite wheel sim 0 changes_test.py
} &
check backend suite wheel host 4 backend_test.py
check oldest-backend suite oldest host 4 backend_test.py
check torchrun under_torchrun torchrun_test.py
check tools tools_from_wheel
check launcher under_torchrun launcher_test.py
check streams suite wheel sim 0 streams_test.py
check launch suite wheel host 0 launch_test.py
wait

passed=0 failed=0
for file in *.status; do
  name=${file%.status}
  read -r status seconds <"$file"
  if ((status == 0)); then
    cases=$(sed -nE 's/(^|.*[^0-9])([0-9]+) passed.*/\2/p' "$name.log" | tail -n 1)
    ((passed += ${cases:-1}))
    echo "$name: ${cases:-1} passed after $seconds s"
  else
    ((++failed))
    tail -n 80 "$name.log"
    echo "$name: FAILED"
  fi
done
echo "$passed passed, $failed failed"
((failed == 0))
