"""The compiler's two entrances: what it refuses of a kernel, and the kernel's IR."""

from __future__ import annotations

import os
from functools import partial

from infinirt_core.backends.cpu.compiler.instructions import refusals
from infinirt_core.backends.cpu.compiler.kernel import Subject, Translation
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.ptx.facts import analyse
from infinirt_core.backends.ptx.syntax import Statement
from infinirt_core.backends.ptx.unit import Unit
from infinirt_core.backends.rtc.names import split_params

_REFUSALS_SHOWN = 5


def find_refusal(unit: Unit, symbol: str, toolchain: tuple[str, ...]) -> str:
    """Why the CPU cannot run a kernel, if it cannot. `toolchain` has the compiler's folders."""
    found = {
        f"{_locate(unit, symbol, toolchain, statement)}: the CPU cannot run {what}": None
        for statement, what in refusals(unit.parsed, unit.parsed.kernels[symbol])
    }
    return "\n".join(list(found)[:_REFUSALS_SHOWN])


def translate(
    unit: Unit, symbol: str, layout: ThreadLayout, features: frozenset[str], toolchain: tuple[str, ...] = ()
) -> Translation:
    module, kernel = unit.parsed, unit.parsed.kernels[symbol]
    is_traced = (
        layout.is_checked and analyse(module, kernel, unit.describe(symbol).params or ()).reach.is_traced
    )
    return Translation(
        Subject(module, kernel, partial(_locate, unit, symbol, toolchain), is_traced), layout, features
    )


def _locate(unit: Unit, symbol: str, toolchain: tuple[str, ...], statement: Statement | None) -> str:
    """The kernel's name, and the innermost line of the user's own files."""
    name, files = split_params(unit.kernels[symbol])[0], unit.parsed.files
    for file, line in () if statement is None else statement.lines:
        if file in files and not files[file].startswith(toolchain) and "__nv_" not in files[file]:
            return f"{name} at {os.path.basename(files[file])}:{line}"
    return name
