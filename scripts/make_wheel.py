"""Packs python/ and the libraries and tools that Bazel has built. Run by scripts/wheel.sh."""

import base64
import hashlib
import platform
import stat
import sys
import tempfile
import zipfile
from pathlib import Path

import tomllib
from assemble import PLUGIN, Tree, add_headers, add_product, add_simulator, version

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())["project"]
# For any Python 3, since it calls the C API through ctypes.
TAG = f"py3-none-linux_{platform.machine()}"


def metadata() -> str:
    fields = {
        "Metadata-Version": "2.2",
        "Name": PROJECT["name"],
        "Version": version(),
        "Summary": PROJECT["description"],
        "Requires-Python": PROJECT["requires-python"],
        "Classifier": "Typing :: Typed",
    }
    return "".join(f"{name}: {value}\n" for name, value in fields.items())


def lay_out(root: Path, information: Path) -> None:
    package = Tree(root / "cohort")
    for source in Path("python/cohort").rglob("*"):
        if source.suffix in (".py", ".typed"):
            package.copy(source, source.relative_to("python/cohort"))
    # The backend's source goes along, for pip to build against the user's PyTorch.
    for source in Path("python/backend").glob("*.*"):
        if source.is_file():
            package.copy(source, source.relative_to("python"))
    add_headers(package)
    tools = [Path("tools", name) for name in PROJECT["scripts"] if name != "cohort-sim"]
    libraries = ("cohort/libcohort.so", "cohort/libcohort_mpi.so", "tools/libcohort-watch.so")
    for path in (*tools, *map(Path, libraries), PLUGIN):
        add_product(package, path)
    add_simulator(package)

    tree = Tree(root / information)
    tree.write(Path("METADATA"), metadata())
    tree.write(
        Path("WHEEL"),
        f"Wheel-Version: 1.0\nGenerator: cohort\nRoot-Is-Purelib: false\nTag: {TAG}\n",
    )
    groups = {"console_scripts": PROJECT["scripts"], **PROJECT["entry-points"]}
    entry_points = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in groups.items()
    ]
    tree.write(Path("entry_points.txt"), "\n".join(entry_points))
    for notice in (Path("LICENSE"), *Path("cohort/package").glob("*.txt")):
        tree.copy(notice, Path("licenses", notice.name))


def pack(root: Path, information: Path, wheel: Path) -> None:
    """Equal files give an equal archive."""
    files = {
        path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }
    record = ""
    for name in sorted(files):
        digest = base64.urlsafe_b64encode(hashlib.sha256(files[name]).digest()).rstrip(b"=")
        record += f"{name},sha256={digest.decode()},{len(files[name])}\n"
    files[information / "RECORD"] = f"{record}{information}/RECORD,,\n".encode()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(str(name))
            mode = 0o755 if name.parent.name == "bin" or name.suffix == ".sh" else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(entry, files[name], zipfile.ZIP_DEFLATED)


def main() -> None:
    name = f"{PROJECT['name']}-{version()}"
    wheel = Path(sys.argv[1], f"{name}-{TAG}.whl")
    wheel.parent.mkdir(parents=True, exist_ok=True)
    information = Path(f"{name}.dist-info")
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder), information)
        pack(Path(folder), information, wheel)
    print(wheel)


if __name__ == "__main__":
    main()
