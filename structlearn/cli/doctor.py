"""`structlearn doctor`: what is installed, and whether the kernels give right answers here."""

import argparse

from structlearn.cli.common import Commands, add_command


def register(commands: Commands) -> None:
    """Add the command."""
    add_command(commands, "doctor", "show versions and devices, and check each kernel", _run)


def _run(_: argparse.Namespace) -> int:
    from structlearn.tasks.doctor import examine

    return 0 if examine(lambda line: print(line, flush=True)) else 1
