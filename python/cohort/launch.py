"""Runs a Python program with Cohort turned on. See docs/pytorch.md.

torchrun --nproc-per-node=8 -m cohort.launch pretrain_gpt.py ...
"""

import argparse
import logging
import runpy
import sys
from pathlib import Path

from cohort import _switch


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m cohort.launch",
        description="Runs a script, or a module, with Megatron's process groups on Cohort.",
        allow_abbrev=False,
    )
    for name, settings in _switch.FLAGS.items():
        parser.add_argument(f"--{name}", **settings)
    parser.add_argument("-m", dest="module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGUMENTS]")
    given = vars(parser.parse_args())
    is_module, command = given.pop("module"), given.pop("command")
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("name the script to run")
    if not is_module and not Path(command[0]).exists():
        parser.error(f"there is no script {command[0]!r}; put -m before a module's name")

    log = logging.getLogger("cohort")
    _switch.turn_on(**given, on_unclean=lambda it: log.error("destroy_model_parallel: %s", it))
    sys.argv = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        return
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(Path(command[0]).resolve().parent)  # As Python does for a script.
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _main()
