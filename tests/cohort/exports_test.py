"""The shared libraries export the public headers' functions, and nothing else."""

import re
import subprocess
from pathlib import Path

import pytest

CORE, MPI = "cohort/libcohort.so", "cohort/libcohort_mpi.so"
HEADERS = {
    CORE: [path for path in Path("pg").glob("*.h") if "mpi" not in path.name]
    + list(Path("topology").glob("*.h")),
    MPI: list(Path("pg").glob("*mpi.h")),
}


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def symbols(library, which, version):
    listing = output("nm", "--dynamic", "--demangle", which, library)
    found = [line[19:].partition("@") for line in listing.splitlines() if line[17] != "A"]
    return {name for name, _, node in found if re.fullmatch(version, node.lstrip("@"))}


def declarations(library):
    return re.sub(r"//.*", "", "".join(path.read_text() for path in HEADERS[library]))


def is_declared(symbol, text):
    *scopes, name = re.sub(r"\[abi:cxx11\]", "", symbol).split("(")[0].split("::")
    if not scopes:
        return name.startswith("cohort_") and f"{name}(" in text
    classes = re.findall(r"^(?:class|struct) (\w+).*\{", text, re.M)
    inside = scopes[0] == "cohort" and all(scope in classes for scope in scopes[1:])
    return inside and f"{name}(" in text


@pytest.mark.parametrize("library", [CORE, MPI])
def test_only_declared_functions_are_exported(library):
    exported = symbols(library, "--defined-only", "(?!COHORT_PRIVATE).*")
    text = declarations(library)
    assert exported
    assert [symbol for symbol in exported if not is_declared(symbol, text)] == []


@pytest.mark.parametrize(
    "symbol",
    ["cohort::Registry::Impl::Destroy()", "cohort::internal::Find()", "absl::Status::ToString()"],
)
def test_a_hidden_symbol_would_be_noticed(symbol):
    assert not is_declared(symbol, declarations(CORE))


@pytest.mark.parametrize("library", [CORE, MPI])
def test_the_whole_c_api_is_exported(library):
    declared = set(re.findall(r"\b(cohort_\w+)\(", declarations(library)))
    assert declared
    assert declared <= symbols(library, "--defined-only", "COHORT_0")


def test_private_symbols_are_just_what_the_mpi_library_needs():
    needed = symbols(MPI, "--undefined-only", "COHORT_PRIVATE")
    assert symbols(CORE, "--defined-only", "COHORT_PRIVATE") == needed


def test_mpi_nccl_and_cuda_are_not_linked_into_the_core():
    def needs(library):
        return re.findall(r"NEEDED.*\[lib(mpi|nccl|cu\w+)\.", output("readelf", "-d", library))

    assert needs(CORE) == []
    assert needs(MPI) == ["mpi"]
