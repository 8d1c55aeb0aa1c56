# shellcheck shell=bash
# ./run package-check [NAME...]: builds and runs programs against Cohort as outside projects would.

cd "${root:?}" || exit
if ! { command -v cmake && command -v make && command -v pkg-config; } >/dev/null; then
  PATH=$PATH:$(conda_prefix package)/bin
fi
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
prefix=$work/moved
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig OMPI_CC=${CC:-gcc} OMPI_CXX=${CXX:-g++}

# A user's MPI, in a folder of its own, so that the toolchain's Abseil cannot make up for the package's.
mkdir -p "$work/mpi/include"
mpi_libraries=$(mpicc --showme:libdirs | cut -d' ' -f1)
for folder in $(mpicc --showme:incdirs); do
  find "$folder" -maxdepth 1 -name 'mpi*.h' -exec cp {} "$work/mpi/include" \;
done
mpi_soname=$(patchelf --print-soname "$mpi_libraries/libmpi.so")
patchelf --set-rpath "$mpi_libraries" --output "$work/mpi/$mpi_soname" "$mpi_libraries/libmpi.so"
ln -s "$mpi_soname" "$work/mpi/libmpi.so"
mpi=(-DOMPI_SKIP_MPICXX -I"$work/mpi/include" "$work/mpi/libmpi.so" "-Wl,-rpath,$work/mpi")
export COHORT_LIBRARY_PATH='' LD_LIBRARY_PATH=$work/mpi

# cycles host|sim COMMAND...: runs a quick start on four ranks, and expects its three cycles.
cycles() {
  local output backend=host
  local how=(4)
  [[ $1 == sim ]] && backend=nccl how=(0 "$prefix/bin/cohort-sim" mpirun --oversubscribe -n 4)
  output=$(cd "$work/runfiles" && timeout 60 tests/support/launch.sh host "${how[@]}" "${@:2}")
  echo "$output"
  [[ $(grep -v 'not clean' <<<"$output" | grep -c "^2 replicas on $backend") == 3 ]]
}

# compile COMPILER PACKAGES ARGUMENTS...
compile() {
  local flags
  read -ra flags < <(pkg-config --cflags --libs "$2")
  "$1" -Wall -Wextra -Werror "${@:3}" "${flags[@]}" "${mpi[@]}"
}

check_archive() {
  local file
  [[ $(ls "$prefix/include") == cohort ]]
  (
    cd "$prefix/share/doc/cohort" || exit
    ls README.md examples/quickstart.cc
    grep -ohP '\]\(\K(?!https?:)[^)#]+' ./*.md | sort -u | xargs ls
  )
  for file in "$prefix"/bin/* "$prefix"/lib/*.so; do
    if readelf -d "$file" | grep -E 'R(UN)?PATH.*[[:]/'; then return 1; fi
    # cohort-switch supplies the real libraries under these names when it runs.
    if ldd "$file" | grep -E 'not found|absl|yaml|hiredis|sodium' |
      grep -vF -e "=> $prefix/" -e libcohort-switch-real-; then return 1; fi
  done
  for file in "$prefix"/bin/*; do "$file" --version; done
  if grep -rlIF -e "$root" -e "$work" "$prefix"; then return 1; fi
}

check_cmake() {
  cp -r examples "$work/cmake"
  cmake -S "$work/cmake" -B "$work/cmake/build" -DCMAKE_PREFIX_PATH="$prefix" \
    -DMPI_CXX_HEADER_DIR="$work/mpi/include" -DMPI_CXX_SKIP_MPICXX=ON \
    -DMPI_CXX_LIB_NAMES=mpi -DMPI_mpi_LIBRARY="$work/mpi/libmpi.so"
  cmake --build "$work/cmake/build"
  cycles host "$work/cmake/build/quickstart"
}

# refused WORDS COMMAND...
refused() {
  local output
  if output=$("${@:2}" 2>&1); then return 1; fi
  tr -s ' \n' ' ' <<<"$output" | grep -F "$1"
}

# What would link and then crash is refused in words, and the C API is still there for it.
check_refusals() {
  local project=$work/refusals syntax
  mkdir -p "$project/other/absl/base"
  cd "$project" || return
  echo '#define ABSL_LTS_RELEASE_VERSION 20220623' >other/absl/base/config.h
  echo '#define MPICH_NUMVERSION 1' >other/mpi.h
  echo '#include <cohort/cohort.h>' >main.cc
  read -ra syntax < <(pkg-config --cflags cohort-cpp)
  syntax=("$OMPI_CXX" -E -o /dev/null -std=c++20 "${syntax[@]}" main.cc)
  "${syntax[@]}"
  refused 'needs C++20' "${syntax[@]}" -std=c++17
  refused 'needs libstdc++' "${syntax[@]}" -D_GLIBCXX_USE_CXX11_ABI=0
  refused 'needs Abseil' "${syntax[@]}" -Iother
  refused 'built for Open MPI' "$OMPI_CC" -E -Iother -I"$prefix/include" "$root/examples/quickstart.c"

  cat >CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.16)
project(refusals CXX)
if(absl_VERSION)
  foreach(part statusor span time)
    add_library(absl::${part} INTERFACE IMPORTED)
  endforeach()
endif()
find_package(Cohort REQUIRED)
add_executable(main main.cc)
target_link_libraries(main PRIVATE Cohort::${API})
END
  local configure=(cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefix")
  refused 'has found 20220623' "${configure[@]}" -DAPI=cohort -Dabsl_VERSION=20220623
  refused 'needs C++20 and libstdc++' "${configure[@]}" -Dabsl_VERSION= \
    -DCMAKE_CXX_FLAGS=-D_GLIBCXX_USE_CXX11_ABI=0
  "${configure[@]}" -DAPI=c_api -Dabsl_VERSION=20220623
}

check_pkg_config() {
  compile "$OMPI_CC" cohort-mpi -std=c11 examples/quickstart.c -o "$work/from-c"
  cycles host "$work/from-c"
  compile "$OMPI_CXX" "cohort-mpi cohort-cpp" -std=c++20 examples/quickstart.cc -o "$work/from-cpp"
  cycles host "$work/from-cpp"
  # nvcc takes none of gcc's -Wl flags.
  if pkg-config --cflags --libs cohort-mpi cohort-cpp | grep -e -Wl,; then return 1; fi
}

# The host defines every function of Abseil, yaml-cpp, hiredis and NCCL that Cohort uses, as a trap.
check_clash() {
  local status=0 soname
  {
    echo '#include <unistd.h>'
    {
      nm -Du --portability bazel-bin/cohort/libcohort{,_mpi}.so |
        awk '$1 ~ /4absl|4YAML|^redis/ && $1 !~ /@COHORT/ { print $1 }'
      grep -oE 'X\(nccl\w+' gpu/nccl.h | cut -c3-
    } | sort -u | awk '{ print "void " $1 "(void) { _exit(42); }" }'
  } >"$work/traps.c"
  compile "$OMPI_CC" cohort-mpi -rdynamic examples/quickstart.c "$work/traps.c" -o "$work/host"
  # It has also loaded them under the file name of Cohort's Abseil.
  soname=$(patchelf --print-needed bazel-bin/cohort/libcohort.so | grep '^libabsl_status\.')
  "$OMPI_CC" -shared -fPIC "$work/traps.c" "-Wl,-soname,$soname" -o "$work/mpi/impostor.so"
  cycles sim env LD_PRELOAD="$work/mpi/impostor.so" "$work/host"

  # The control: the libraries as Bazel links them do fall in.
  LD_LIBRARY_PATH=$root/bazel-bin/cohort:$LD_LIBRARY_PATH tests/support/launch.sh host 0 "$work/host" ||
    status=$?
  ((status == 42))
}

# bazel_project ARGUMENTS...: builds in an outside project that has Cohort as a repository.
bazel_project() {
  local commit
  rm -rf "$work/cohort.git" "$work/bazel"
  # A repository of the working tree, so that what is not yet committed is checked too.
  git init --quiet --bare "$work/cohort.git"
  git ls-files -z --cached --others --exclude-standard |
    GIT_DIR=$work/cohort.git git --work-tree=. update-index -z --add --remove --stdin
  GIT_DIR=$work/cohort.git git --work-tree=. -c user.name=check -c user.email=check@localhost \
    -c commit.gpgsign=false commit --quiet --no-verify --message=Snapshot
  commit=$(GIT_DIR=$work/cohort.git git rev-parse HEAD)

  mkdir "$work/bazel"
  cp examples/quickstart.cc "$work/bazel"
  cd "$work/bazel" || return
  cat >WORKSPACE <<END
load("@bazel_tools//tools/build_defs/repo:git.bzl", "git_repository")
git_repository(name = "cohort", remote = "file://$work/cohort.git", commit = "$commit")
load("@cohort//third_party:deps.bzl", "cohort_deps", "offline_stand_ins")
offline_stand_ins()
cohort_deps()
END
  echo 'cc_binary(name = "quickstart", srcs = ["quickstart.cc"], deps = ["@cohort//cohort:mpi"])' >BUILD
  bazel --batch --output_base="$work/bazel-output" build --noenable_bzlmod --cxxopt=-std=c++20 \
    --incompatible_strict_action_env --sandbox_add_mount_pair=/tmp \
    --disk_cache="${cohort_cache:?}/package-check" "$@"
}

# Compiles the program and a part of the library.
check_bazel() {
  bazel_project --output_groups=compilation_outputs //:quickstart @cohort//topology:layout
}

# Builds the whole library again, which takes minutes, so it runs only when it is named.
check_bazel_whole() {
  bazel_project //:quickstart
  cycles host "$PWD/bazel-bin/quickstart"
}

checks=(archive cmake refusals pkg_config clash bazel)
for name in "$@"; do
  declare -F "check_$name" >/dev/null || die "no check named $name; there are: ${checks[*]} bazel_whole"
done
(($#)) && checks=("$@")

mkdir -p "$work/runfiles/tests" "$prefix"
cp -r tests/support "$work/runfiles/tests"
./run package "$work/release" >/dev/null
tar --extract --file="$(echo "$work"/release/*.tar.gz)" --strip-components=1 --directory="$prefix"

passed=0 failed=0
set +e
for name in "${checks[@]}"; do
  start=$SECONDS
  # Not the condition of an if, where the shell would ignore set -e.
  (
    set -e
    "check_$name"
  ) >"$work/log" 2>&1
  status=$?
  if ((status == 0)); then
    ((++passed))
    echo "$name: passed after $((SECONDS - start)) s"
  else
    ((++failed))
    tail -n 40 "$work/log"
    echo "$name: FAILED"
  fi
done
echo "$passed passed, $failed failed"
((failed == 0))
