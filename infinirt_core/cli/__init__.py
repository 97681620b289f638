"""The `infinirt` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from infinirt_core.cli import check, demo, info, new_plugin
from infinirt_core.plugin.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="infinirt", description="One runtime API for every accelerator.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (info, demo, check, new_plugin):
        name = command.__name__.rpartition(".")[2].replace("_", "-")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except Error as error:
        print(f"infinirt: {error}", file=sys.stderr)
        return 1
