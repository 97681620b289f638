"""A module of PTX on the CPU. A kernel gets machine code at its first launch with each layout of threads."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import threading
from array import array
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from infinirt_core.backends.cpu import limits
from infinirt_core.backends.cpu.compiler import machine
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.ptx.program import Program
from infinirt_core.backends.ptx.unit import Unit, reading_ptx
from infinirt_core.backends.rtc.compiler import Compiler
from infinirt_core.backends.rtc.nvrtc import find_nvrtc
from infinirt_core.plugin import SLOT_BYTES, KernelInfo
from infinirt_core.plugin._threads.bodies import free_function, new_function
from infinirt_core.plugin.cache import cached_outputs, digest_of_files
from infinirt_core.plugin.errors import UnsupportedError

if TYPE_CHECKING:
    from infinirt_core.backends.cpu.compiler.kernel import Translation

# Kernels see the GPU whose results the CPU is tested against.
ARCHITECTURE = 90
# For each kernel's handle, its module, its unit and its symbol there.
owners: dict[int, tuple[CpuModule, Unit, str]] = {}


@cache
def compiler() -> Compiler:
    return find_nvrtc().for_ptx(ARCHITECTURE, "-lineinfo")


class CpuModule:
    """One loaded copy of a PTX program, with variables of its own."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._lock = threading.RLock()
        self._kernels: dict[tuple[Unit, str], KernelInfo] = {}
        self._functions: dict[tuple[Unit, str, ThreadLayout], int] = {}
        self._code: list[machine.LoadedCode] = []
        self._storage: dict[tuple[Unit, str], tuple[int, int]] = {}
        self._memory: list[object] = []
        limits.check_unit(program.units[0])

    def kernel(self, name: str) -> KernelInfo:
        unit, symbol = found = self._program.kernel(name)
        with self._lock:
            if found not in self._kernels:
                if unit.instance:
                    limits.check_unit(unit)
                self._admit(unit, symbol)
                handle = new_function(0, 0)
                self._kernels[found] = unit.describe(
                    symbol, handle=handle, max_shared=limits.dynamic_shared(unit, symbol), specializes=True
                )
                owners[handle] = self, unit, symbol
            return self._kernels[found]

    def specialize(self, unit: Unit, symbol: str, layout: ThreadLayout) -> int:
        with self._lock:
            if (unit, symbol, layout) not in self._functions:
                limits.check_launch(unit, symbol)
                self._functions[unit, symbol, layout] = self._load(unit, symbol, layout)
            return self._functions[unit, symbol, layout]

    def variable(self, name: str) -> tuple[int, int]:
        with self._lock:
            return self._locate(*self._program.variable(name))

    def unload(self) -> None:
        for kernel in self._kernels.values():
            del owners[kernel.handle]
        for function in (*self._functions.values(), *(each.handle for each in self._kernels.values())):
            free_function(function)
        for code in self._code:
            code.close()
        self._memory.clear()

    @reading_ptx()
    def _admit(self, unit: Unit, symbol: str) -> None:
        def find() -> list[bytes]:
            from infinirt_core.backends.cpu.compiler.translation import find_refusal

            return [find_refusal(unit, symbol, _toolchain()).encode()]

        if refusal := cached_outputs(["cpu refusal", unit.digest, symbol, _translators()], find)[0]:
            raise UnsupportedError(refusal.decode())

    @reading_ptx()
    def _load(self, unit: Unit, symbol: str, layout: ThreadLayout) -> int:
        code, names = _machine_code(unit, symbol, layout)
        self._code.append(loaded := machine.LoadedCode(code))
        if table := [word for name in names for word in self._locate(unit, name)]:
            ctypes.memmove(loaded.address("variables"), array("Q", table).tobytes(), 8 * len(table))
        sizes = [each.size for each in self._kernels[unit, symbol].params or ()]
        slots = (
            len(sizes)
            + sum(-(-size // SLOT_BYTES) for size in sizes if size > SLOT_BYTES)
            + layout.is_checked
        )
        return new_function(loaded.address("body"), slots, layout.is_cooperative)

    @reading_ptx()
    def _locate(self, unit: Unit, symbol: str) -> tuple[int, int]:
        """A variable's address and size. It is made at its first use."""
        from infinirt_core.backends.cpu.variables import Storage

        unit, symbol = home = self._program.home_of(unit, symbol)
        if home not in self._storage:
            known = unit.parsed.variables
            own = (function.code.variables for function in unit.parsed.functions.values())
            variable = known.get(symbol) or next(each[symbol] for each in own if symbol in each)
            self._memory.append(storage := Storage(variable))
            self._storage[home] = storage.address, storage.size
            storage.initialize(variable, lambda name: self._locate(unit, name)[0] if name in known else None)
        return self._storage[home]


@cache
def _translators() -> str:
    """What is on disk is stale once one of these files has changed."""
    here = Path(__file__).parent
    paths = [*here.glob("compiler/*.py"), *here.glob("workers/checks.*"), *here.glob("workers/services.*")]
    return digest_of_files([*paths, *here.parent.glob("ptx/*.py")])


def _machine_code(unit: Unit, symbol: str, layout: ThreadLayout) -> tuple[bytes, list[str]]:
    """An object file, and its variables' names. It is stored by its IR, so it outlasts other edits."""

    @cache
    def translation() -> Translation:
        from infinirt_core.backends.cpu.compiler.translation import translate

        return translate(unit, symbol, layout, machine.host().enabled, _toolchain())

    def describe() -> list[bytes]:
        return [
            hashlib.sha256(translation().text.encode()).digest(),
            json.dumps(translation().variables).encode(),
        ]

    def build() -> list[bytes]:
        return [machine.build(translation().text, machine.host(), translation().is_by_thread)]

    tools = _translators(), *machine.identity()
    digest, names = cached_outputs(["cpu translation", unit.digest, symbol, repr(layout), *tools], describe)
    return cached_outputs(["cpu code", digest.hex(), *tools], build)[0], json.loads(names)


def _toolchain() -> tuple[str, ...]:
    return (os.path.dirname(os.path.dirname(__file__)), *compiler().folders)
