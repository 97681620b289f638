"""Write a small working plugin to start from."""

from __future__ import annotations

import argparse
import re
import shlex
from pathlib import Path
from string import Template

from infinirt_core.plugin.errors import ArgumentError

_TEMPLATES = Path(__file__).with_name("template")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the backend's name, as in infinirt_core.device(NAME)")
    parser.add_argument("folder", type=Path, help="a new or empty folder")


def run(options: argparse.Namespace) -> int:
    name, folder = options.name.strip().lower().replace("-", "_"), options.folder.expanduser()
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or name in ("core", "cpu"):
        raise ArgumentError(
            f"{options.name!r} cannot name a backend: use letters and digits, and not core or cpu"
        )
    files = {
        "pyproject.toml": "pyproject.toml.in",
        f"infinirt_{name}.py": "plugin.py.in",
        "test_conformance.py": "test_conformance.py.in",
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ArgumentError(f"{folder} is not empty")
        for target, template in files.items():
            (folder / target).write_text(Template((_TEMPLATES / template).read_text()).substitute(name=name))
    except OSError as error:
        raise ArgumentError(f"{folder} cannot be written: {error}") from error
    print(f"Wrote {', '.join(files)}. Next:")
    print(f"  pip install -e {shlex.quote(str(folder.resolve()))}\n  infinirt check {name}")
    return 0
