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

# Sets COHORT_TOOLCHAIN, COHORT_CUDA and the search paths. Either prefix may be given by the user.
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
  export COHORT_TOOLCHAIN COHORT_CUDA PATH=$COHORT_TOOLCHAIN/bin:$PATH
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
