"""Builds service.ptx from service.cu."""

from __future__ import annotations

import hashlib
from pathlib import Path

from infinirt_nvidia.nvrtc import compile_source

SOURCE = Path(__file__).with_name("service.cu")
_OLDEST_TARGET = 75


def stamp() -> str:
    """The first line of a service.ptx that is up to date."""
    return f"// Built from {SOURCE.name} with SHA-256 {hashlib.sha256(SOURCE.read_bytes()).hexdigest()}\n"


if __name__ == "__main__":
    built = compile_source(SOURCE.read_text(), SOURCE.name, _OLDEST_TARGET).ptx
    SOURCE.with_suffix(".ptx").write_text(stamp() + built[built.index(".version") :].rstrip() + "\n")
