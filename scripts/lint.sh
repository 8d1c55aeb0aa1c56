# shellcheck shell=bash
# ./run lint [--fix] [FILES]: every linter, over all tracked and new files or over those named.

cd "${root:?}" || exit
linters=$(conda_prefix lint)/bin
fix=false
if [[ ${1:-} == --fix ]]; then
  fix=true
  shift
fi
if (($#)); then
  all_files=$(printf '%s\n' "$@")
else
  all_files=$(git ls-files --cached --others --exclude-standard)
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
failures=()
# check NAME PATTERN COMMAND...: runs the command on the files that match the pattern.
check() {
  local name=$1 files
  mapfile -t files < <(grep -E "$2" <<<"$all_files")
  shift 2
  ((${#files[@]} == 0)) || "$@" "${files[@]}" || failures+=("$name")
}

# The units that the build compiles: a file that is part of one is checked with it, and parsed once.
units() {
  local generated unit
  mapfile -t generated < <(bazel query 'filter("_unity.cc$", kind("generated file", //...:*))' 2>/dev/null)
  build "${generated[@]}"
  printf '%s\n' "$@" >"$scratch/named"
  for unit in "${generated[@]}"; do
    unit=bazel-bin/${unit#//}
    unit=${unit/://}
    grep -oP '(?<=#include ")[^"]+' "$unit" | tee -a "$scratch/covered" |
      grep -cxFf "$scratch/named" >/dev/null && echo "$unit"
  done
  grep -vxFf "$scratch/covered" "$scratch/named" || true
}

# Prints the flags for C++. Parsing the standard library and Abseil is most of a file's time, so their
# headers are parsed once.
cpp_flags() {
  local flags
  mapfile -t flags < <(source_flags)
  if [[ ! -e $scratch/outside.pch ]]; then
    grep -rhE '^#include (<[a-z_]+>|"absl/.*")$' base pg topology | sort -u >"$scratch/outside.h"
    "$linters/clang-22" -std=c++20 "${flags[@]}" -fpch-instantiate-templates -x c++-header \
      "$scratch/outside.h" -o "$scratch/outside.pch"
  fi
  printf '%s\n' "${flags[@]}" -std=c++20 -include-pch "$scratch/outside.pch"
}

c_flags() { source_flags && echo -std=c11; }

# tidy c|cpp FILES
tidy() {
  local flags
  mapfile -t flags < <("$1_flags")
  shift
  units "$@" | xargs -P "$(nproc)" -I FILE \
    "$linters/clang-tidy" --quiet --config-file=.clang-tidy FILE -- "${flags[@]}" 2>&1 |
    { grep -v 'warnings\? generated' || true; }
}

# Files that the build compiles only as part of a unit must not lean on one another.
alone() {
  local flags
  mapfile -t flags < <(cpp_flags)
  units "$@" >/dev/null
  printf '%s\n' "$@" | { grep -xFf "$scratch/covered" || true; } |
    xargs -r -P "$(nproc)" -n 1 "$linters/clang-22" -w -fsyntax-only "${flags[@]}"
}

# The thread-safety analysis sees only base/mutex.h's locks, and must object to a missing one.
locks() {
  local flags
  mapfile -t flags < <(cpp_flags)
  ! grep -HnE '(std|absl)::\w*[mM]utex\b' "$@" | grep -vE '^base/mutex\.h:|NOLINT\(annotated\)' || return
  printf '%s\n' '#include "base/mutex.h"' 'cohort::internal::Mutex mutex;' \
    'int count ABSL_GUARDED_BY(mutex);' 'int Unguarded() { return count; }' >"$scratch/control.cc"
  "$linters/clang-tidy" --quiet --config-file=.clang-tidy "$scratch/control.cc" -- "${flags[@]}" \
    >"$scratch/control.log" 2>&1 || true
  grep -q 'error:.*clang-diagnostic-thread-safety' "$scratch/control.log" ||
    { echo "lint: the thread-safety analysis missed its control" >&2 && false; }
}

# The torch.distributed backend is one unit, which pip builds against PyTorch's headers.
tidy_backend() {
  local include
  include=$(conda_prefix pytorch)/include || return
  "$linters/clang-tidy" --quiet --config-file=.clang-tidy --header-filter=/python/backend/ \
    python/backend/module.cpp -- -std=c++20 -DNDEBUG -I. '-DCOHORT_TORCH_VERSION=""' \
    -isystem "$include" -isystem "$include/torch/csrc/api/include" -isystem "$include/python3.13" 2>&1 |
    { grep -v 'warnings\? generated' || true; }
}

cpp='\.(c|cc|cpp|h)$'
library='^(base|gpu|nvls|pg|topology|witness)/'
starlark='(^|/)(BUILD|WORKSPACE)$|\.(bzl|bazel)$'
# Cohort builds with Bazel 7's native C++ and shell rules, which need no download.
buildifier=("$linters/buildifier" "--warnings=-native-cc-binary,-native-cc-common,-native-cc-info,-native-cc-library,-native-cc-test,-native-sh-test,-native-sh-library,-native-sh-binary")
if $fix; then
  check clang-format "$cpp" "$linters/clang-format" -i
  check buildifier "$starlark" "${buildifier[@]}" --lint=fix
  check ruff '\.pyi?$' "$linters/ruff" check --quiet --fix
  check ruff '\.pyi?$' "$linters/ruff" format --quiet
else
  check clang-format "$cpp" "$linters/clang-format" --dry-run --Werror
  check buildifier "$starlark" "${buildifier[@]}" --mode=check --lint=warn
  check shellcheck '\.sh$|(^|/)run$' "$linters/shellcheck" --external-sources
  check ruff '\.pyi?$' "$linters/ruff" check --quiet
  check ruff '\.pyi?$' "$linters/ruff" format --quiet --check
  check mypy '^(python|scripts|tools)/.*\.py$' "$linters/mypy" --no-error-summary
  check clang-tidy '\.c$' tidy c
  check clang-tidy '\.cc$' tidy cpp
  check alone "$library.*\.cc$" alone
  check locks "$library.*\.(cc|h)$" locks
  check clang-tidy '^python/backend/.*\.(cpp|h)$' tidy_backend
fi
if ((${#failures[@]})); then
  echo "lint: failed: ${failures[*]}" >&2
  exit 1
fi
echo "lint: clean"
