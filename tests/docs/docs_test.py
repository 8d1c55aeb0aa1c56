"""The manual is true to the code. Run by ./run docs-check, from the root of the checkout."""

import ast
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.compatibility import surface

README = Path("README.md")
PAGES = [README, *sorted(Path("docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.M | re.S)
COMPILERS = {"c": ["gcc", "-xc", "-std=c11"], "cpp": ["g++", "-xc++", "-std=c++20"]}
UNCHECKED = {"cmake", "json", "sh", "text", "yaml"}
# The classes of the variables that Python examples use.
VARIABLES = {
    "registry": "cohort.Registry",
    "report": "cohort.Report",
    "tracker": "cohort.torch.Tracker",
    "cohort_leaks": "cohort.pytest_plugin.LeakCheck",
}
PRODUCT = ["base", "witness", "gpu", "nvls", "pg", "scripts", "tools", "topology"]


def blocks(language):
    """Each block's page, first line and code."""
    found = []
    for page in PAGES:
        text = page.read_text()
        for block in FENCE.finditer(text):
            if block[2] == language:
                found.append((page, text.count("\n", 0, block.start(3)) + 1, block[3]))
    assert found
    return found


def test_every_block_names_a_known_language():
    used = {block[2] for page in PAGES for block in FENCE.finditer(page.read_text())}
    assert used - UNCHECKED <= {"", "python", *COMPILERS}


def one_unit(language, examples):
    """The examples in one source, whose errors name the page and the line."""
    include = re.compile(r"^#include .*$", re.M)
    lines = [line for _, _, code in examples for line in include.findall(code)]
    for number, (page, line, code) in enumerate(examples):
        code = f'#line {line} "{page}"\n' + include.sub("", code)
        if language == "cpp":
            lines.append(f"namespace example_{number} {{\n{code}}}")
        else:
            lines.append(f"#define main main_{number}\n{code}#undef main")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("language", "control"),
    [
        ("cpp", "void Wrong(cohort::Registry& registry) { registry.Demolish(); }\n"),
        ("c", "void wrong(cohort_registry* registry) { cohort_destroy(registry); }\n"),
    ],
)
def test_the_examples_compile_and_a_wrong_one_does_not(language, control):
    command = [*COMPILERS[language], "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-I."]
    command += ["-Wno-return-type"] * (language == "c")  # A renamed main lacks its implicit return.
    command += ["-DOMPI_SKIP_MPICXX", "-isystem", os.environ["COHORT_TOOLCHAIN"] + "/include", "-"]
    source = one_unit(language, [*blocks(language), ("control", 1, control)])
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert set(re.findall(r"^(.+?):[\d:]+ (?:fatal )?error", result.stderr, re.M)) == {"control"}, (
        result.stderr
    )


def unknown_python_names(code):
    """Of the names and keyword arguments that an example takes from Cohort."""
    entries = set().union(*map(surface.module_entries, surface.MODULES))

    def resolved(node):
        first, dot, rest = ast.unparse(node).partition(".")
        name = VARIABLES.get(first, first) + dot + rest
        return name if re.fullmatch(r"cohort(\.\w+)+", name) else None

    def takes(name, keyword):
        signature = re.compile(rf"{re.escape(name)}\(.*\b{keyword}\b")
        return f"{name}.{keyword}" in entries or any(map(signature.match, entries))

    unknown = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and (name := resolved(node)) and name not in entries:
            unknown.append(name)
        if isinstance(node, ast.Call) and (name := resolved(node.func)):
            unknown += [f"{name}({k.arg}=)" for k in node.keywords if not takes(name, k.arg)]
    return unknown


def test_python_examples_use_names_that_exist():
    assert unknown_python_names("\n".join(code for _, _, code in blocks("python"))) == []


def test_a_wrong_python_example_would_be_noticed():
    assert unknown_python_names("registry.demolish()\ncohort.Layout(tp=2, zp=2)") == [
        "cohort.Layout(zp=)",
        "cohort.Registry.demolish",
    ]
    with pytest.raises(SyntaxError):
        unknown_python_names("with cohort.Registry(")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(text):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", text))


def broken_links(page, text):
    broken = []
    for link in links(text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page}: {link}")
    return broken


def test_links_resolve():
    assert [link for page in PAGES for link in broken_links(page, page.read_text())] == []


def test_a_broken_link_would_be_noticed():
    text = "[a](docs/api.md#threads) [b](docs/api.md#fibres) [c](docs/none.md) [d](#none)"
    assert len(broken_links(README, text)) == 3


def unlisted_pages(readme):
    listed = {Path(link.partition("#")[0]) for link in links(readme.partition("## Manual")[2])}
    return [str(page) for page in PAGES[1:] if page not in listed]


def test_the_readme_lists_every_page():
    assert unlisted_pages(README.read_text()) == []
    assert unlisted_pages(README.read_text().replace("docs/api.md", "")) == ["docs/api.md"]


def commands_that_ci_skips(readme):
    shell = "".join(block[3] for block in FENCE.finditer(readme) if block[2] == "sh")
    commands = {line.partition("#")[0].strip() for line in shell.splitlines()}
    assert commands
    return commands - set(re.findall(r"^step (.*)", Path(".ci/run").read_text(), re.M))


def test_ci_runs_the_readmes_commands_as_written():
    assert commands_that_ci_skips(README.read_text()) == set()
    assert commands_that_ci_skips("```sh\n./run dance\n```") == {"./run dance"}


def texts_not_in_the_source(page):
    """Of the first column's. The parts on either side of a "…" must be in one file."""
    files = [path for folder in PRODUCT for path in Path(folder).rglob("*")]
    sources = [
        re.sub(r'"\s+"|^\s*//.*', "", path.read_text(), flags=re.M)
        for path in files
        if path.suffix in (".cc", ".sh")
    ]
    texts = re.findall(r"^\| `([^`]+)` \|", page, re.M)
    assert len(texts) == len(re.findall(r"^\| ", page, re.M)) - page.count("\n|---") > 0
    return [
        text
        for text in texts
        if not any(all(part.strip() in source for part in text.split("…")) for source in sources)
    ]


def test_the_troubleshooting_texts_are_the_products():
    assert texts_not_in_the_source(Path("docs/troubleshooting.md").read_text()) == []


def test_a_text_that_has_gone_would_be_noticed():
    page = "| `NOT CLEAN` | a |\n| `NOT CLEAN … nor tidy` | b |"
    assert texts_not_in_the_source(page) == ["NOT CLEAN … nor tidy"]
