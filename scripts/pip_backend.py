"""The build backend (PEP 517) that pip calls. It needs nothing from a package index."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    temporary = not (ROOT / "bazel-bin").exists()
    try:
        command = [ROOT / "scripts/wheel.sh", Path(wheel_directory).resolve()]
        built = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    finally:
        # pip deletes its clone, which would leave Bazel's server and output behind.
        if temporary and (ROOT / "bazel-bin").exists():
            clean = [str(ROOT / "run"), "exec", "bazel", "clean", "--expunge"]
            subprocess.run(clean, cwd=ROOT, check=False)
    return Path(built.stdout.splitlines()[-1]).name


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    from assemble import version
    from make_wheel import metadata

    name = f"cohort-{version()}"
    archive = Path(sdist_directory).resolve() / f"{name}.tar.gz"
    if not shutil.which("git"):
        raise RuntimeError("a source archive is made from a checkout: install git")
    information = f"--add-virtual-file={name}/PKG-INFO:{metadata()}"
    command = ["git", "archive", f"--prefix={name}/", information, f"--output={archive}", "HEAD"]
    subprocess.run(command, cwd=ROOT, check=True)
    return archive.name
