# shellcheck shell=bash
# ./run python-check: installs the Python package with pip as users would, outside the checkout, and
# tests it and its torch.distributed backend on PyTorch for the CPU.

cd "${root:?}" || exit
pytorch=$(conda_prefix pytorch)
work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
export PYTHONDONTWRITEBYTECODE=1 PIP_NO_INDEX=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
export PYTEST_ADDOPTS='-q --color=no --tb=short -p no:cacheprovider'
unset PYTHONPATH COHORT_LIBRARY_DIR

build //tests/sim:libraries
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

launch() { timeout 400 tests/support/launch.sh "$@"; }

# install_and_cycle ENVIRONMENT SOURCE
install_and_cycle() {
  "$1/bin/python" -m pip install "$2" && launch host 4 "$1/bin/python" tests/python/cycles.py
}

build_backend() {
  wheel/bin/python -m pip install --no-build-isolation wheel/lib/python3.*/site-packages/cohort/backend
}

# suite host|sim RANKS FILE: every rank runs the file, and stops at its first failure.
suite() {
  launch "$1" "$2" wheel/bin/python -m pytest -x "tests/python/$3"
}

under_torchrun() {
  launch sim 0 wheel/bin/python -m torch.distributed.run --nproc-per-node=4 --rdzv-backend=c10d \
    --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -m -- pytest -x "tests/python/$1"
}

# Leaves the output and the status of a check in files, so that it can run beside another.
check() {
  local status=0 start=$SECONDS
  "${@:2}" >"$1.log" 2>&1 || status=$?
  echo "$status $((SECONDS - start))" >"$1.status"
}

check from-wheel install_and_cycle wheel "$wheel"
check backend-build build_backend &
check from-git install_and_cycle git "git+file://$work/clone"
check package suite host 0 package_test.py
wait
check registry-on-host suite host 4 registry_test.py
check registry-on-simulator suite sim 4 registry_test.py
check backend suite host 4 backend_test.py
check torchrun under_torchrun torchrun_test.py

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
