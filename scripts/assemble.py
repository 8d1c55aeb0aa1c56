"""Lays out what Bazel has built as a relocatable tree, for ./run install, package and bundle.

bin/               tools
include/cohort/    headers
lib/               libcohort.so, libcohort_mpi.so, and files for CMake and pkg-config
lib/cohort/        copies of the libraries that these need, but for MPI, NCCL, CUDA and the system's
lib/cohort/sim/    the simulator, for bin/cohort-sim
share/doc/cohort/  the README, the manual and the examples
"""

import argparse
import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

BUILT = Path("bazel-bin")
VENDOR = Path("lib/cohort")
VENDORED = re.compile(r"lib(absl_|yaml-cpp|hiredis|sodium|gtest|gmock)")
STORE_LIBRARIES = ("libhiredis", "libsodium")
# Symbols of Abseil and yaml-cpp, mangled or not, and of templates that take their types.
FOREIGN_SYMBOL = re.compile(r"4absl|^Absl|^FLAGS_|4YAML")
# It shares the Abseil of the tool that loads it.
PLUGIN = Path("tools/libcohort-tools-mpi.so")
TEMPLATES = Path("cohort/package")
# An installed header first checks that the program is built as the libraries were.
HEADER_CHECKS = {
    "cohort/cohort.h": "built_with.h",
    "cohort/mpi.h": "built_with_mpi.h",
    "cohort/c_api_mpi.h": "built_with_mpi.h",
}
BUNDLE_MARK = ".cohort-bundle"


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def version() -> str:
    return str(re.findall(r'kVersion = "(.*)"', Path("topology/version.h").read_text())[0])


def is_elf(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def toolchain() -> Path:
    return Path(os.environ["COHORT_TOOLCHAIN"])


def locate(library: str) -> Path:
    own = os.environ.get("COHORT_MPI" if library.startswith("libmpi") else "COHORT_VALKEY")
    prefixes = [Path(own)] if own and library.startswith(("libmpi", *STORE_LIBRARIES)) else []
    for prefix in (*prefixes, toolchain()):
        for pattern in ("lib", "lib/*-linux-gnu", "lib64"):
            for found in prefix.glob(f"{pattern}/{library}"):
                return found
    sys.exit(f"run: {library} is not under {toolchain()}")


@cache
def needed(file: Path) -> list[str]:
    """The libraries that a file names and that the tree must carry."""
    return [
        name for name in run("patchelf", "--print-needed", file).split() if VENDORED.match(name)
    ]


def closure(names: list[str]) -> list[str]:
    found = list(names)
    for name in found:
        found += [other for other in needed(locate(name)) if other not in found]
    return found


def local_mpi() -> Path | None:
    """The folder of the MPI that Cohort is built with, if the loader knows of no other."""
    library = locate("libmpi.so").resolve()
    soname = run("patchelf", "--print-soname", library).strip()
    try:
        ctypes.CDLL(soname)
    except OSError:
        return library.parent
    return library.parent if str(library) in Path("/proc/self/maps").read_text() else None


def private_name(library: str) -> str:
    return "libcohort_" + library.removeprefix("lib")


@cache
def private_symbols(library: str) -> list[str]:
    listing = run("nm", "--dynamic", "--defined-only", "--portability", locate(library))
    names = (line.split()[0] for line in listing.splitlines())
    if library.startswith(STORE_LIBRARIES):
        return [name for name in names if name not in ("_init", "_fini")]
    return [name for name in names if FOREIGN_SYMBOL.search(name)]


class Tree:
    """Writes files under a root.

    With `reuse`, a binary whose source is unchanged is left alone. Binaries that need MPI also look
    in the folder `mpi`.
    """

    def __init__(self, root: Path, reuse: bool = False, mpi: Path | None = None) -> None:
        self.mpi = mpi
        self.root = root
        self.reuse = reuse
        self.written: set[Path] = set()

    def fresh(self, name: Path) -> Path:
        """Unlinks what is there, since a running program may have it mapped."""
        path = self.root / name
        self.written.add(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path

    def write(self, name: Path, text: str, mode: int = 0o644) -> None:
        path = self.fresh(name)
        path.write_text(text)
        path.chmod(mode)

    def copy(self, source: Path, name: Path) -> Path:
        path = self.fresh(name)
        shutil.copyfile(source, path)
        path.chmod(0o755 if os.access(source, os.X_OK) else 0o644)
        return path

    def add(self, source: Path, name: Path, isolate: bool = False) -> None:
        """Adds a file; a binary is stripped and brings its libraries.

        A library that is loaded into others' programs is isolated: it gets copies of what it needs
        under other file and symbol names, which the program's own cannot stand in for.
        """
        path = self.root / name
        if path in self.written:
            return
        if not is_elf(source):
            self.copy(source, name)
            return
        stamp = max(source.stat().st_mtime_ns, Path(__file__).stat().st_mtime_ns)
        if self.reuse and path.exists() and path.stat().st_mtime_ns == stamp:
            self.written.add(path)
        else:
            self.copy(source, name)
            run("strip", "--strip-unneeded", path)
            if isolate:
                self.isolate(source, path)
            folders = [f"$ORIGIN/{os.path.relpath(to, name.parent)}" for to in (VENDOR, "lib")]
            if self.mpi and "libmpi.so" in run("patchelf", "--print-needed", source):
                folders.append(str(self.mpi))
            run("patchelf", "--set-rpath", ":".join(folders), path)
            os.utime(path, ns=(stamp, stamp))
        for library in needed(source):
            self.add(
                locate(library), VENDOR / (private_name(library) if isolate else library), isolate
            )

    @staticmethod
    def isolate(source: Path, path: Path) -> None:
        own = [source.name] if VENDORED.match(source.name) else []
        libraries = closure(own + needed(source))
        if not libraries:
            return
        symbols = sorted({symbol for library in libraries for symbol in private_symbols(library)})
        renames = path.with_name(path.name + ".renames")
        renames.write_text("".join(f"{symbol} cohort.{symbol}\n" for symbol in symbols))
        run("patchelf", "--rename-dynamic-symbols", renames, path)
        renames.unlink()
        edits = [
            word for old in needed(source) for word in ("--replace-needed", old, private_name(old))
        ]
        if edits:
            run("patchelf", *edits, path)
        if own:
            run("patchelf", "--set-soname", path.name, path)


@dataclass
class Target:
    path: Path  # Under bazel-bin.
    label: str
    command: list[str]  # Of a test.
    environment: dict[str, str]

    def runfiles(self) -> Iterator[tuple[Path, Path]]:
        """Each file that it needs to run, and that file's path in the workspace."""
        for line in Path(f"{BUILT / self.path}.runfiles_manifest").read_text().splitlines():
            name, _, source = line.partition(" ")
            if name.startswith("cohort/") and source:
                yield Path(source), Path(name.removeprefix("cohort/"))


def path_of(label: str, package: Path = Path()) -> Path:
    if label.startswith("//"):
        return Path(label[2:].replace(":", "/").lstrip("/"))
    return package / label.removeprefix(":")


def read_targets(manifest: Path) -> list[Target]:
    """Reads the output of bazel query --output=streamed_jsonproto."""
    targets = []
    for line in manifest.read_text().splitlines():
        rule = json.loads(line)["rule"]
        values = {attribute["name"]: attribute for attribute in rule["attribute"]}
        path = path_of(rule["name"])
        command = []
        if rule["ruleClass"] == "sh_test":
            command = [str(path_of(values["srcs"]["stringListValue"][0]))]
            for word in values["args"].get("stringListValue", []):
                label = re.fullmatch(r"\$\(rootpath (.*)\)", word)
                command += [str(path_of(label[1], path.parent))] if label else shlex.split(word)
        pairs = values.get("env", {}).get("stringDictValue", [])
        environment = {pair["key"]: pair["value"] for pair in pairs}
        targets.append(Target(path, rule["name"], command, environment))
    return targets


@cache
def settings() -> dict[str, str]:
    """What templates say of this build."""
    config = (toolchain() / "include/absl/base/config.h").read_text()
    open_mpi = "ompi_mpi_comm_world" in run("nm", "--dynamic", BUILT / "cohort/libcohort_mpi.so")
    return {
        "VERSION": version(),
        "ABSEIL_VERSION": re.findall(r"#define ABSL_LTS_RELEASE_VERSION (\d+)", config)[0],
        "MPI_NAME": "Open MPI" if open_mpi else "MPICH",
        "MPI_MACRO": "OPEN_MPI" if open_mpi else "MPICH_NUMVERSION",
    }


def fill(template: Path, **more: str) -> str:
    return re.sub(r"@(\w+)@", lambda match: (settings() | more)[match[1]], template.read_text())


def add_headers(tree: Tree) -> None:
    """Moves the umbrella headers and all that they include under include/cohort/."""
    include = re.compile(r'^#include "((?:pg|topology)/.*?)"', re.MULTILINE)
    headers = sorted(Path("cohort").glob("*.h"))
    for check in set(HEADER_CHECKS.values()):
        tree.write(Path("include/cohort", check), fill(TEMPLATES / f"{check}.in"))
    for header in headers:
        text = header.read_text()
        if check := HEADER_CHECKS.get(str(header), ""):
            text = text.replace("#include", f'#include "cohort/{check}"\n#include', 1)
        headers += [path for path in map(Path, include.findall(text)) if path not in headers]
        name = header if header.parent == Path("cohort") else "cohort" / header
        tree.write("include" / name, include.sub(r'#include "cohort/\1"', text))


def add_product(tree: Tree, path: Path) -> None:
    if path.suffix == ".so":
        tree.add(BUILT / path, Path("lib", path.name), isolate=path != PLUGIN)
    else:
        tree.add(
            BUILT / path, Path("examples" if path.parts[0] == "examples" else "bin", path.name)
        )


def add_products(tree: Tree, targets: list[Target]) -> None:
    add_headers(tree)
    for target in targets:
        if not target.command:
            add_product(tree, target.path)


def add_simulator(tree: Tree) -> None:
    """In a folder that no loader searches, since its libraries have the names of NVIDIA's."""
    source = Path("tests/sim")
    for file in (*(BUILT / source).glob("lib*.so.*[0-9]"), *source.glob("*.sh")):
        tree.add(file, VENDOR / "sim" / file.name)
    tree.write(Path("bin/cohort-sim"), fill(TEMPLATES / "cohort-sim.sh"), 0o755)


def add_documents(tree: Tree) -> None:
    """A link follows its target to where that is installed, or else becomes plain text."""
    folder = Path("share/doc/cohort")
    places = {page: folder / page.relative_to("docs") for page in Path("docs").rglob("*.*")}
    places |= {file: folder / file for file in Path("examples").rglob("*.*") if file.is_file()}
    for file in (Path("README.md"), Path("LICENSE"), *TEMPLATES.glob("*.txt")):
        places[file] = folder / file.name

    def moved(page: Path, link: re.Match[str]) -> str:
        target = Path(os.path.normpath(page.parent / link["path"]))
        place = places.get(target, "include/cohort" / target)
        if target not in places and tree.root / place not in tree.written:
            return link["text"]
        return f"[{link['text']}]({os.path.relpath(place, places[page].parent)}{link['anchor']})"

    links = re.compile(r"\[(?P<text>[^][]*)]\((?P<path>[\w./-]+)(?P<anchor>(#[^)]*)?)\)")
    for source, place in places.items():
        if source.suffix == ".md":
            tree.write(place, links.sub(partial(moved, source), source.read_text()))
        else:
            tree.copy(source, place)


def add_abseil(tree: Tree) -> list[str]:
    """The C++ API hands out Abseil's types, so programs without Abseil get this copy to use."""
    headers = toolchain() / "include"
    for header in sorted(headers.glob("absl/**/*")):
        if header.is_file():
            tree.copy(header, VENDOR / "include" / header.relative_to(headers))
    parts = ("status", "statusor", "strings", "time")
    sonames = [run("patchelf", "--print-soname", locate(f"libabsl_{p}.so")).strip() for p in parts]
    libraries = closure(sonames)
    for library in libraries:
        tree.add(locate(library), VENDOR / library)
    return libraries


def install(tree: Tree, targets: list[Target]) -> None:
    add_products(tree, targets)
    abseil = add_abseil(tree)
    flags = " ".join(f"-l:{library}" for library in abseil)
    for pattern, folder in {"*.pc.in": "lib/pkgconfig", "*.cmake.in": "lib/cmake/Cohort"}.items():
        for template in TEMPLATES.glob(pattern):
            text = fill(template, ABSEIL_FILES=" ".join(abseil), ABSEIL_FLAGS=flags)
            tree.write(Path(folder, template.stem), text)
    add_simulator(tree)
    add_documents(tree)


def bundle(root: Path, targets: list[Target]) -> None:
    tree = Tree(root, reuse=True, mpi=local_mpi())
    tree.write(Path(BUNDLE_MARK), "./run bundle replaces everything in this folder.\n")
    add_products(tree, targets)
    tree.copy(Path("tests/support/launch.sh"), Path("tests/support/launch.sh"))
    tree.copy(Path("scripts/leak_check.py"), Path("leak-check")).chmod(0o755)
    lines = []
    for test in (target for target in targets if target.command):
        for source, name in test.runfiles():
            if name != test.path:
                tree.add(source, name)
        settings = [f"{key}={value}" for key, value in test.environment.items()]
        lines.append(shlex.join(["check", test.label, *settings, *test.command]))
    script = Path("scripts/bundle_tests.sh").read_text().replace("# TESTS", "\n".join(lines))
    tree.write(Path("run-tests.sh"), script, 0o755)
    for path in root.rglob("*"):
        if path.is_file() and path not in tree.written:
            path.unlink()
    size = sum(path.stat().st_size for path in tree.written) / 2**20
    print(f"{root}: {len(lines)} GPU tests, {size:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["labels", "install", "package", "bundle"])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("folder", type=Path, nargs="?")
    arguments = parser.parse_args()
    targets = read_targets(arguments.manifest)
    try:
        if arguments.action == "labels":
            print("\n".join(target.label for target in targets))
        elif arguments.action == "bundle":
            bundle(arguments.folder, targets)
        else:
            mpi = local_mpi() if arguments.action == "install" else None
            install(Tree(arguments.folder, mpi=mpi), targets)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"run: {arguments.action} failed: {error}")


if __name__ == "__main__":
    main()
