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

tidy() {
  local flags=(-I. -DNDEBUG -DOMPI_SKIP_MPICXX) folder
  for folder in "$COHORT_TOOLCHAIN/include" "$COHORT_CUDA"/{,targets/*/,extras/CUPTI/}include; do
    flags+=(-isystem "$folder")
  done
  units "$@" | xargs -P "$(nproc)" -I FILE \
    "$linters/clang-tidy" --quiet --config-file=.clang-tidy FILE -- "${flags[@]}" -std="${standard:?}" 2>&1 |
    { grep -v 'warnings\? generated' || true; }
}

# The torch.distributed backend is one unit, which pip builds against PyTorch's headers.
tidy_backend() {
  local include
  include=$(conda_prefix pytorch)/include || return
  "$linters/clang-tidy" --quiet --config-file=.clang-tidy --header-filter=/python/backend/ \
    python/backend/module.cpp -- -std=c++17 -DNDEBUG -I. '-DCOHORT_TORCH_VERSION=""' \
    -isystem "$include" -isystem "$include/torch/csrc/api/include" -isystem "$include/python3.12" 2>&1 |
    { grep -v 'warnings\? generated' || true; }
}

cpp='\.(c|cc|cpp|h)$'
starlark='(^|/)(BUILD|WORKSPACE)$|\.bzl$'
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
  standard=c11 check clang-tidy '\.c$' tidy
  standard=c++20 check clang-tidy '\.cc$' tidy
  check clang-tidy '^python/backend/.*\.(cpp|h)$' tidy_backend
fi
if ((${#failures[@]})); then
  echo "lint: failed: ${failures[*]}" >&2
  exit 1
fi
echo "lint: clean"
