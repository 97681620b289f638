"""Builds the .ptx beside each of the plugin's .cu files."""

from __future__ import annotations

import hashlib
from pathlib import Path

from infinirt_nvidia.nvrtc import compile_source

SOURCES = sorted(Path(__file__).parent.glob("*.cu"))
_OLDEST_TARGET = 75


def stamp(source: Path) -> str:
    """The first line of a .ptx that is up to date."""
    return f"// Built from {source.name} with SHA-256 {hashlib.sha256(source.read_bytes()).hexdigest()}\n"


if __name__ == "__main__":
    for path in SOURCES:
        built = compile_source(path.read_text(), path.name, _OLDEST_TARGET).ptx
        path.with_suffix(".ptx").write_text(stamp(path) + built[built.index(".version") :].rstrip() + "\n")
