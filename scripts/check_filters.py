"""Fails if a GoogleTest case is left out by every target, or if a filter names no case."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from fnmatch import fnmatchcase

QUERY = 'attr(args, "gtest_filter", tests(//...))'
USE = re.compile(r"\$\(rootpath ([^)]+)\) --gtest_filter=(\S+)")


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def filters_by_program() -> dict[str, set[str]]:
    filters = defaultdict(set)
    for line in output("bazel", "query", "--output=streamed_jsonproto", QUERY).splitlines():
        rule = json.loads(line)["rule"]
        arguments = next(it["stringListValue"] for it in rule["attribute"] if it["name"] == "args")
        use = USE.search(" ".join(arguments))
        if use is None:
            sys.exit(f"{rule['name']}: put --gtest_filter straight after its program")
        package = rule["name"].partition(":")[0]
        filters[use[1] if use[1].startswith("//") else package + use[1]].add(use[2])
    # Those that only ever run whole need not be GoogleTest programs.
    return {program: some for program, some in filters.items() if some != {"*"}}


def cases_of(program: str) -> list[str]:
    path = "bazel-bin/" + program.removeprefix("//").replace(":", "/")
    cases, suite = [], ""
    listing = output("tests/support/launch.sh", "host", "1", path, "--gtest_list_tests")
    for line in listing.splitlines():
        name = line.partition("#")[0].strip()
        if line.startswith(" "):
            cases.append(suite + name)
        else:
            suite = name
    return cases


def problems(cases: list[str], filters: set[str]) -> list[str]:
    found, run = [], set()
    for text in filters:
        wanted, _, unwanted = text.partition("-")
        sides = []
        for side in (wanted or "*", unwanted):
            matched = set()
            for pattern in filter(None, side.split(":")):
                some = {case for case in cases if fnmatchcase(case, pattern)}
                found += [] if some else [f"the pattern {pattern} matches no case"]
                matched |= some
            sides.append(matched)
        run |= sides[0] - sides[1]
    return found + [f"no target runs {case}" for case in cases if case not in run]


def main() -> int:
    control = problems(["A.One", "A.Two", "B.One"], {"A.*:C.*-*Two"})
    if len(control) != 3:
        sys.exit(f"the control should show a dead pattern and two cases left out, not {control}")
    filters = filters_by_program()
    subprocess.run(["bazel", "build", "--show_result=0", *filters], check=True)
    failed = 0
    for program, its_filters in sorted(filters.items()):
        found = problems(cases_of(program), its_filters)
        failed += bool(found)
        for problem in found:
            print(f"{program}: {problem}")
    print(f"{len(filters) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
