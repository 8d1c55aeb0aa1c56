"""The installed package, in one process."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cohort._torch_versions import check_version

import cohort
from cohort import _abi

pytest_plugins = ["pytester"]
INCLUDE = Path(cohort.__file__).parent / "include"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_what_an_exit_handler_drops_aside_is_freed_before_python_ends():
    result = python("""
import atexit, time
class Slow:
    def __del__(self):
        time.sleep(0.3)
        print("freed", flush=True)
atexit.register(lambda: _waiting.drop_aside([Slow()]))  # It runs after Cohort's own.
from cohort import _waiting
""")
    assert result.stdout == "freed\n", result.stderr


def test_a_late_wait_is_not_held_by_another_thread_with_the_same_id():
    result = python("""
import threading
from cohort._waiting import Aside
ended = Aside(int)
ended._ended.wait()
ended._task = f"/proc/self/task/{threading.get_native_id()}"
print(ended.wait())
""")
    assert result.stdout == "True\n", result.stderr


def test_importing_it_loads_neither_pytorch_nor_mpi():
    code = """
import sys, cohort
cohort.version()
maps = open("/proc/self/maps").read()
print("libcohort.so" in maps, "libmpi" in maps, "torch" in sys.modules)"""
    assert python(code).stdout.split() == ["True", "False", "False"]
    assert (INCLUDE.parent / "py.typed").exists()


def test_structs_match_the_header(tmp_path):
    lines = ["#include <cohort/c_api.h>"]
    # Any other field is a pointer, whose class is 5.
    scalars = {"b": "bool", "d": "double", "i": "int32_t", "q": "int64_t", "z": "size_t"}
    scalars = {_abi.TYPES[letter]: c for letter, c in {**scalars, "s": "const char*"}.items()}
    for name, struct in _abi._CLASSES.items():
        claims = [f"sizeof(cohort_{name}) == {ctypes.sizeof(struct)}"]
        for field, kind in struct._fields_:
            claims.append(f"offsetof(cohort_{name}, {field}) == {getattr(struct, field).offset}")
            value = f"((cohort_{name}*)0)->{field}"
            claims.append(
                f"_Generic({value}, {scalars[kind]}: 1, default: 0)"
                if kind in scalars
                else f"__builtin_classify_type({value}) == 5"
            )
        lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    (tmp_path / "abi.c").write_text("\n".join(lines))
    compiler = os.environ.get("CC", "gcc")
    subprocess.run([compiler, "-fsyntax-only", f"-I{INCLUDE}", tmp_path / "abi.c"], check=True)


def test_signatures_match_the_header():
    header = "".join(path.read_text() for path in INCLUDE.glob("cohort/pg/c_api*.h"))
    header = re.sub(r"\(\*\w+\)\(.*?\)", "", " ".join(re.sub("//.*", "", header).split()))
    plain = {"void": "v", "bool": "b", "double": "d", "size_t": "z", "int64_t": "q"}

    def letter(declaration):
        if re.fullmatch(r"const char\*( \w+)?", declaration.strip()):
            return "s"
        kind = declaration.split()[0]
        return "p" if "*" in declaration or kind == "cohort_stream" else plain.get(kind, "i")

    for name, signature in {**_abi.FUNCTIONS, **_abi.MPI_FUNCTIONS}.items():
        result, arguments = re.search(
            rf"((?:const )?\w+\*?) cohort_{name}\((.*?)\);", header
        ).groups()
        letters = "".join(map(letter, arguments.split(","))).replace("v", "")
        assert f"{letter(result)}:{letters}" == signature, name


def test_a_layout_takes_any_integers_and_sequences():
    layout = cohort.Layout(cp=np.int64(6), hierarchical_cp=np.array([2, 3]))
    assert layout.to_json() == '{"cp": 6, "hierarchical_cp": [2, 3]}'
    assert cohort.Layout(cp=6, hierarchical_cp=range(2, 4)).to_json() == layout.to_json()


def test_a_pytorch_outside_the_range_is_told_the_range():
    check_version("2.9.0a0+git1"), check_version("2.14.1")
    with pytest.raises(ImportError, match="supports PyTorch 2.9 to 2.14, and this is 2.8.0"):
        check_version("2.8.0")
    with pytest.warns(RuntimeWarning, match="has not been tested on 2.15.0"):
        check_version("2.15.0")


def test_exiting_while_cohorts_thread_calls_into_python():
    code = """
import threading, time, cohort
called = threading.Event()
class Empty:
    def get(self, key): called.set(); time.sleep(0.01)
    set = delete = lambda *arguments: None
    add = lambda *arguments: 1
bootstrap = cohort.store_bootstrap(Empty(), 1, 2)
threading.Thread(target=cohort.Registry, args=[bootstrap], daemon=True).start()
called.wait()"""
    result = python(code)
    assert result.returncode == 0, result.stderr


def test_exiting_with_an_open_registry():
    result = python("import cohort; cohort.Registry(cohort.mpi_bootstrap()).initialize('{}')")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_fixture_fails_just_the_tests_that_leaked(pytester):
    pytester.makepyfile(
        """
        import os, pytest, cohort

        pytestmark = pytest.mark.usefixtures("cohort_leaks")

        @pytest.fixture(scope="module")
        def registry():
            with cohort.Registry(cohort.mpi_bootstrap()) as made:
                yield made

        def test_clean(registry):
            registry.default()
            registry.initialize(cohort.Layout())
            registry.destroy()

        def test_leaks_a_group(registry):
            registry.new_group([0], cohort.GroupSpec(name="forgotten"))

        def test_clean_after_a_leak(registry):
            pass

        def test_leaks_a_registry():
            cohort.Registry(cohort.mpi_bootstrap())

        def test_leaks_a_descriptor(cohort_leaks):
            cohort_leaks.watch("descriptors")
            os.dup(1)

        def test_leaks_in_a_teardown(registry):
            registry.release(registry.attach_callback([registry.default()], lambda: 1 / 0))
        """
    )
    result = pytester.runpytest_subprocess("-rE", timeout=60)
    blamed = set(re.findall(r"^ERROR \S+::test_(\w+)", str(result.stdout), re.MULTILINE))
    assert blamed == {
        f"leaks_{it}" for it in ("a_group", "a_registry", "a_descriptor", "in_a_teardown")
    }
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*group 'forgotten', made at *.py:*"])
