"""LLVM: turns IR into an object file for a processor, and loads one."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from infinirt_core.backends.cpu.workers import checks, services

# The search for vectors in straight code takes longer than all else in a longer kernel.
_MOST_LINES_TO_PACK = 8000


class MachineTarget(NamedTuple):
    triple: str
    processor: str
    features: str

    @property
    def enabled(self) -> frozenset[str]:
        return frozenset(each[1:] for each in self.features.split(",") if each.startswith("+"))

    def machine(self) -> Any:
        _start_llvm()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.processor, self.features, 2, "pic", "small", jit=True)


@cache
def host() -> MachineTarget:
    return MachineTarget(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def identity() -> list[str]:
    """All that machine code depends on, besides its IR."""
    return [llvmlite.__version__, *host()]


@cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for name, address in (services.SYMBOLS | checks.SYMBOLS).items():
        llvm.add_symbol(f"infinirt_{name}", address)
    # For the arithmetic that an old processor leaves to a library.
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)


def build(text: str, target: MachineTarget, vectorizes: bool) -> bytes:
    """Code that is in vectors already needs only tidying. LLVM may find vectors in code that `vectorizes`."""
    machine = target.machine()
    with machine, llvm.parse_assembly(text, llvm.create_context()) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(2)
        options.loop_vectorization = vectorizes
        options.slp_vectorization = vectorizes and text.count("\n") <= _MOST_LINES_TO_PACK
        options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        # llvmlite's own `close` frees nothing here, since another base class's empty `_dispose` wins.
        NewPassManager._dispose(passes)
        passes.detach()
        return bytes(machine.emit_object(module))


class LoadedCode:
    """An object file in memory, until `close`."""

    def __init__(self, code: bytes) -> None:
        # llvmlite's memory manager keeps code and data within the 2 GiB that the code can address.
        empty = llvm.parse_assembly("", llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(empty, host().machine(), use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_global_value_address(name))

    def close(self) -> None:
        self._engine.close()
