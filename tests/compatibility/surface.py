"""Lists what users can call, one entry a line, from the headers, the package and --help.

A function has an entry for each way to call it, so a new optional argument only adds entries.
To add today's to the kept list: python3 -m tests.compatibility.surface FOLDER_OF_THE_TOOLS
"""

import ast
import re
import subprocess
import sys
from pathlib import Path

KEPT = Path("tests/compatibility/surface.txt")
TOOLS = [f"cohort-{name}" for name in ("bench", "doctor", "plan", "stress", "switch", "watch")]
MODULES = ["cohort", "cohort.megatron", "cohort.pytest_plugin", "cohort.torch"]
# Visible, but not for users: padding, and constructors that only the library can feed.
NO_PROMISE = re.compile(
    r"::(reserved|\w*padding)$|<State>|\((address|witness|state, mode, options)\)|_QUOTE"
)
INCLUDE = re.compile(r'^#include "(.+)"', re.M)


def public_headers():
    """What the headers in cohort/ include, directly or not."""
    found = sorted(Path("cohort").glob("*.h"))
    for header in found:
        included = map(Path, INCLUDE.findall(header.read_text()))
        found += [path for path in included if path not in found and path.parts[0] != "absl"]
    return found


def split(text):
    """At the commas outside brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter in "(<{") - (letter in ")>}")
        if letter == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts if part.strip()]


def closing(text, start):
    """The place of the bracket that closes the one at `start`."""
    opener, depth = text[start], 0
    closer = {"(": ")", "{": "}"}[opener]
    for place in range(start, len(text)):
        depth += (text[place] == opener) - (text[place] == closer)
        if depth == 0:
            return place
    raise ValueError(f"unclosed bracket in {text[start : start + 80]}")


def declarations(text):
    """Each declaration of a scope as its head and, if it has braces, its body."""
    while end := re.search(r"[;{]", text):
        head, body, rest = text[: end.start()], None, end.end()
        while text[rest - 1] == "{":
            rest = closing(text, rest - 1) + 1
            if head.count("(") == head.count(")"):
                body = text[len(head) + 1 : rest - 1]
                break
            rest += re.search(r"[;{]", text[rest:]).end()  # The braces were a default argument.
            head = text[: rest - 1]
        yield head.strip(), body
        text = text[rest:]


def parameter_type(parameter):
    declared = parameter.partition(" = ")[0]
    if "(*" in declared:
        return re.sub(r"\(\*\w+\)", "(*)", declared)
    return re.sub(r"(?<=[\w>*&]) \w+$", "", declared)


def member_entries(head, scope):
    """Of a function, a field, a constant or an alias."""
    plain = head
    while (simpler := re.sub(r"<[^<>]*>", lambda found: "." * len(found[0]), plain)) != plain:
        plain = simpler
    call = re.match(r"[^=(]*?(operator\W\W?|~?\w+)\((?!\*)", plain)
    if not call:
        name = re.search(r"\(\*(\w+)\)|(\w+)(\[\d+\])?( =.*)?$", plain)
        return {scope + (name[1] or name[2])}
    parameters = split(head[call.end() : closing(head, call.end() - 1)])
    types = [parameter_type(parameter) for parameter in parameters]
    least = sum(" = " not in parameter for parameter in parameters)
    forms = (", ".join(types[:count]) for count in range(least, len(types) + 1))
    return {f"{scope}{call[1]}({form})" for form in forms}


def scope_entries(text, scope, public=True):
    entries = set()
    for head, body in declarations(text):
        if label := re.match(r"(public|protected|private): ?", head):
            public, head = label[1] == "public", head[label.end() :]
        forward = body is None and re.fullmatch(r"(friend )?(class|struct) \w+", head)
        if not public or not head or forward or re.search(r"^using \w+::|= delete$", head):
            continue
        opened = re.fullmatch(
            r"(?:typedef )?(namespace|class|struct|enum class|enum) ?(\w*).*", head
        )
        if body is None or not opened or "(" in head:
            entries |= member_entries(head, scope)
        elif opened[1].startswith("enum"):
            inner = scope + (opened[2] + "::") * (opened[1] == "enum class")
            entries |= {inner + name for name in split(body)} | ({scope + opened[2]} - {scope})
        else:
            entries.add(scope + opened[2])
            entries |= scope_entries(body, f"{scope}{opened[2]}::", opened[1] != "class")
    return entries


def header_entries(text):
    text = re.sub(r"//.*|/\*.*?\*/|#ifdef __cplusplus[^#]*#endif", "", text)
    macros = set(re.findall(r"^#define (\w*[A-Z])\b", text, re.M))
    return macros | scope_entries(" ".join(re.sub(r"(?m)^#.*", "", text).split()), "")


def function_entries(name, node, bound):
    arguments = node.args
    positional = [one.arg for one in arguments.posonlyargs + arguments.args][bound:]
    least = len(positional) - len(arguments.defaults)
    entries = {f"{name}({', '.join(positional[:n])})" for n in range(least, len(positional) + 1)}
    return entries | {f"{name}({one.arg}=)" for one in arguments.kwonlyargs}


def definition_entries(name, node, in_class=False):
    entries = {name}
    if isinstance(node, ast.FunctionDef):
        decorators = set(map(ast.unparse, node.decorator_list))
        if "property" not in decorators:
            entries |= function_entries(name, node, in_class and "staticmethod" not in decorators)
    elif isinstance(node, ast.ClassDef):
        for member, child in definitions(node).items():
            if member == "__init__":
                entries |= function_entries(name, child, True)
            elif not member.startswith("_") or member.endswith("__"):
                entries |= definition_entries(f"{name}.{member}", child, in_class=True)
        for part in ast.walk(node):
            stored = isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
            if stored and re.fullmatch(r"self\.[a-z]\w*", ast.unparse(part)):
                entries.add(f"{name}.{part.attr}")
    return entries


def definitions(tree):
    found = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            found[ast.unparse(node.target if hasattr(node, "target") else node.targets[0])] = node
    return found


def read_module(module):
    path = Path("python", *module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()


def module_entries(module, read=read_module):
    """Its __all__, or else its functions and classes. It is read, as importing may need PyTorch."""
    tree = ast.parse(read(module))
    found = definitions(tree)
    if "__all__" in found:
        names = ast.literal_eval(found["__all__"].value)
    else:
        names = [name for name, node in found.items() if hasattr(node, "name") and name[0] != "_"]
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cohort."):
            source = definitions(ast.parse(read(node.module)))
            found |= {one.name: source[one.name] for one in node.names if one.name in source}
    return {module}.union(*(definition_entries(f"{module}.{name}", found[name]) for name in names))


def help_entries(tool, text):
    return {f"{tool} {flag}" for flag in re.findall(r"^  (--\w+)", text, re.M)}


def help_text(folder, tool):
    command = [Path(folder, tool), "--help"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def today(folder):
    entries = set().union(
        *(header_entries(header.read_text()) for header in public_headers()),
        *map(module_entries, MODULES),
        *(help_entries(tool, help_text(folder, tool)) for tool in TOOLS),
    )
    return {entry for entry in entries if not NO_PROMISE.search(entry)}


def kept():
    return set(KEPT.read_text().splitlines())


if __name__ == "__main__":
    KEPT.write_text("".join(f"{entry}\n" for entry in sorted(kept() | today(sys.argv[1]))))
