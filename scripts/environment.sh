# shellcheck shell=bash
# Finds or installs the toolchain. Sourced by ./run, with $root set to the checkout.

cohort_cache=${COHORT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cohort}

die() {
  echo "run: $*" >&2
  exit 2
}

package_manager() {
  command -v micromamba || command -v mamba || command -v conda
}

# Prints the prefix of the environment that third_party/NAME.yml describes, installing it first if
# need be. The prefix is named after the file's content, so checkouts share it until they differ.
conda_prefix() {
  local spec=${root:?}/third_party/$1.yml manager prefix
  prefix=$cohort_cache/$1-$(sha256sum <"$spec" | cut -c1-12)
  if [[ ! -e $prefix/.complete ]]; then
    manager=$(package_manager) ||
      die "install micromamba, mamba or conda, which ./run uses to fetch third_party/$1.yml"
    mkdir -p "$cohort_cache"
    (
      flock 9
      [[ -e $prefix/.complete ]] && exit
      echo "run: installing third_party/$1.yml into $prefix" >&2
      rm -rf "$prefix"
      "$manager" env create --yes --quiet --prefix "$prefix" --file "$spec" >&2 &&
        touch "$prefix/.complete"
    ) 9>"$prefix.lock" || die "could not install third_party/$1.yml; see the messages above"
  fi
  echo "$prefix"
}

has_nvidia_headers() {
  [[ -e $1/include/cuda.h ]] &&
    [[ -e $1/include/cupti.h || -e $1/extras/CUPTI/include/cupti.h ]] &&
    grep -qs nvlinkCentricSched "$1/include/nccl.h" /usr/include/nccl.h # NCCL 2.28 or later
}

# prefix_with HEADERS NAME: the toolchain if it has that folder of headers, or else NAME's environment.
prefix_with() {
  if [[ -d $COHORT_TOOLCHAIN/include/$1 ]] || ! package_manager >/dev/null; then
    echo "$COHORT_TOOLCHAIN"
  else
    conda_prefix "$2"
  fi
}

# Sets COHORT_TOOLCHAIN, COHORT_CUDA, COHORT_CLI11, COHORT_VALKEY and the search paths. The user may
# give any prefix.
activate_toolchain() {
  command -v "${CC:-g++}" >/dev/null || die "install a C++20 compiler (g++ 12 or later)"
  if [[ -z ${COHORT_TOOLCHAIN:-} ]]; then
    if ! package_manager >/dev/null && command -v bazel >/dev/null && [[ -d /usr/include/absl ]]; then
      COHORT_TOOLCHAIN=/usr
    else
      COHORT_TOOLCHAIN=$(conda_prefix toolchain) || exit
    fi
  fi
  if [[ -z ${COHORT_CUDA:-} ]]; then
    COHORT_CUDA=${CUDA_HOME:-/usr/local/cuda}
    has_nvidia_headers "$COHORT_CUDA" || COHORT_CUDA=$(conda_prefix cuda) || exit
  fi
  COHORT_CLI11=${COHORT_CLI11:-$(prefix_with CLI cli11)} || exit
  COHORT_VALKEY=${COHORT_VALKEY:-$(prefix_with hiredis valkey)} || exit
  export COHORT_TOOLCHAIN COHORT_CUDA COHORT_CLI11 COHORT_VALKEY PATH=$COHORT_TOOLCHAIN/bin:$PATH
  if [[ -d $COHORT_TOOLCHAIN/lib/jvm/bin ]]; then
    export CONDA_PREFIX=$COHORT_TOOLCHAIN JAVA_HOME=$COHORT_TOOLCHAIN/lib/jvm
  fi
  # NCCL and CUPTI are loaded at run time; the user's own search path comes first.
  COHORT_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$COHORT_CUDA/lib64:$COHORT_CUDA/lib
  export COHORT_LIBRARY_PATH=$COHORT_LIBRARY_PATH:$COHORT_CUDA/extras/CUPTI/lib64
  export LD_LIBRARY_PATH=$COHORT_LIBRARY_PATH
  if ((EUID == 0)); then
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  fi
}

# Prints, one to a line, the flags with which any source file compiles from the checkout's root.
source_flags() {
  local folder
  printf '%s\n' -I. -DNDEBUG -DOMPI_SKIP_MPICXX
  for folder in {"$COHORT_TOOLCHAIN","$COHORT_CLI11","$COHORT_VALKEY"}/include \
    "$COHORT_CUDA"/{,targets/*/,extras/CUPTI/}include; do
    printf '%s\n' -isystem "$folder"
  done
}
