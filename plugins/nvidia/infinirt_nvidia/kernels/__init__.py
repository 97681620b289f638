"""The plugin's own kernels. They ship as PTX, so that they need no NVRTC."""

from __future__ import annotations

from pathlib import Path

FOLDER = Path(__file__).parent
_OLDEST_TARGET = 75


def generate(source: Path) -> str:
    """The text of the .ptx beside a .cu file."""
    from infinirt_core.backends.rtc import Source, find_nvrtc

    outputs = find_nvrtc().for_ptx(_OLDEST_TARGET).compile(Source(source.read_text(), source.name)).outputs
    built = outputs["PTX"].rstrip(b"\0").decode()
    compiler = next(line for line in built.splitlines() if "release" in line)
    heading = f"// Generated from {source.name} by `python -m infinirt_nvidia.kernels`.\n{compiler}\n"
    return heading + built[built.index(".version") :].rstrip() + "\n"
