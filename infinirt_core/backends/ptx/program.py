"""A module's units: the one that was compiled first, and one for each template instantiated since."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from infinirt_core.backends.ptx.unit import Unit, compile_unit
from infinirt_core.backends.rtc.compiler import Compiler, Source
from infinirt_core.backends.rtc.names import address_of, matching, may_be_instantiated
from infinirt_core.plugin.errors import ArgumentError, CompileError
from infinirt_core.plugin.records import LoadedModule

_NAMES_SHOWN = 20


class Program:
    """Finds kernels and variables by their C++ names. With no `origin`, it has only what `unit` holds."""

    def __init__(self, unit: Unit, origin: tuple[Compiler, Source] | None = None) -> None:
        self.units = [unit]
        self._origin = origin
        self._found: dict[str, tuple[Unit, str]] = {}
        self._lock = threading.Lock()

    @staticmethod
    def compile(compiler: Compiler, source: Source) -> Program:
        return Program(compile_unit(compiler, source), (compiler, source))

    def loaded_as(self, handle: object) -> LoadedModule:
        headers = self._origin and self._origin[1].headers
        return LoadedModule(handle, self.units[0].image, self.units[0].log, headers.users if headers else b"")

    def kernel(self, name: str) -> tuple[Unit, str]:
        """Return a kernel's unit and its symbol there, instantiating a template if needed."""
        with self._lock:
            if name not in self._found:
                self._found[name] = self._find_kernel(name)
            return self._found[name]

    def variable(self, name: str) -> tuple[Unit, str]:
        """Return the first unit that has a variable, and its symbol there. All units share that copy."""
        for unit in self.units:
            if symbol := _single(name, "variable", unit.variables):
                return unit, symbol
        raise _missing(name, "variable", self.units[0].variables)

    def home_of(self, unit: Unit, symbol: str) -> tuple[Unit, str]:
        """Return the unit and symbol that own the storage of one of `unit`'s variables."""
        name = unit.variables.get(symbol)
        for earlier in self.units[: self.units.index(unit)]:
            for other in (other for other, each in earlier.variables.items() if each == name):
                return earlier, other
        return unit, symbol

    def _find_kernel(self, name: str) -> tuple[Unit, str]:
        first = self.units[0]
        if symbol := _single(name, "kernel", first.kernels):
            return first, symbol
        if self._origin is None or not may_be_instantiated(name):
            raise _missing(name, "kernel", first.kernels)
        compiler, source = self._origin
        source.check_unchanged(name)
        try:
            unit = compile_unit(compiler, source, address_of(name))
        except CompileError as error:
            if not compiler.blames_only_expressions(error):
                raise
            raise _missing(name, "kernel", first.kernels, str(error)) from None
        for known in self.units:
            if unit.instance in known.kernels:
                return known, unit.instance
        if unit.instance not in unit.kernels:
            raise _missing(name, "kernel", first.kernels)
        self.units.append(unit)
        return unit, unit.instance


def _single(name: str, kind: str, names: Mapping[str, str]) -> str:
    symbols = [name] if name in names else matching(name, names)
    if len(symbols) > 1:
        choices = ", ".join(repr(names[symbol]) for symbol in symbols[:_NAMES_SHOWN])
        raise ArgumentError(f"the module has no single {kind} {name!r}; ask for one of: {choices}")
    return "".join(symbols)


def _missing(name: str, kind: str, names: Mapping[str, str], details: str = "") -> ArgumentError:
    known = ", ".join([*names.values()][:_NAMES_SHOWN]) or "none but templates, if any"
    return ArgumentError(f"the module has no single {kind} {name!r}; it has: {known}\n{details}".strip())
