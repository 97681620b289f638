"""Shows Triton's launches to a watch. They bypass the dispatcher, so their launchers are wrapped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.arrays import watches
from infinirt_core.libraries.torch.capture.operation import TorchOp
from infinirt_core.libraries.torch.capture.schemas import extensions
from infinirt_core.libraries.torch.storages import tensors_in
from infinirt_core.plugin.callbacks import call_back
from infinirt_core.plugin.patching import replacing

_UNKNOWN_REACH = "it is a Triton kernel that may reach past its arguments"

_analysed: WeakKeyDictionary[Any, dict[str, bool] | None] = WeakKeyDictionary()


@contextmanager
def showing_launches() -> Iterator[None]:
    known = (
        (compat.INDUCTOR_LAUNCHER, "CachingAutotuner", _describe_generated),
        ("triton.runtime.jit", "JITFunction", _describe_handwritten),
        ("triton.runtime.autotuner", "Autotuner", None),
    )
    with ExitStack() as stack:
        for module, name, describe in known:
            if (launcher := getattr(sys.modules.get(module), name, None)) is not None:
                stack.enter_context(replacing(launcher, "run", partial(_watched, describe)))
        yield


def _watched(describe: Callable[..., TorchOp] | None, original: Any) -> Any:
    """Wrap a launcher's `run`. Our own code is not observed, so the original may compile and time kernels."""

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if describe is not None and callable(kwargs.get("grid")):
            kwargs["grid"] = partial(call_back, kwargs["grid"])
        launch = partial(original, kernel, *args, **kwargs)
        watch = watches.active[-1] if watches.active else None
        is_compiling = not compat.mode_count()  # The compiler sets the modes aside.
        if describe is None or watch is None or not watch.is_watching or is_compiling or kwargs.get("warmup"):
            return launch()
        with compat.without_modes():
            operation = describe(kernel, launch, args, kwargs)
            if any(each.device != watch.device for each in operation.tensors):
                return watch.transfer(operation, f"{operation.label} uses another device's memory")
            if watch.data_guards is not None:
                watch.data_guards.forget(operation.written)
            return watch.perform(operation)

    compat.hide_from_compiler(run.__code__)
    return run


def _describe_generated(kernel: Any, launch: Callable[[], Any], args: Any, kwargs: Any) -> TorchOp:
    """Describe a launch by Inductor, whose names for its own kernels' parameters tell their use."""
    label, tensors = kernel.inductor_meta.get("kernel_name", kernel.fn.__name__), tensors_in(args)
    if kernel.heuristic_type.name == "USER_AUTOTUNE":
        return TorchOp(kernel, label, launch, tensors, tensors, True, _UNKNOWN_REACH, may_overrun=True)
    mutated = kernel.inductor_meta.get("mutated_arg_names", ())
    named = [pair for pair in zip(kernel.fn.arg_names, args, strict=False) if torch.is_tensor(pair[1])]
    if len(named) != len(tensors):
        return TorchOp(kernel, label, launch, tensors, tensors, True, _UNKNOWN_REACH)
    read = [tensor for name, tensor in named if not name.startswith("out_ptr")]
    written = [tensor for name, tensor in named if not name.startswith("in_ptr") or name in mutated]
    has_descriptors = any("Descriptor" in type(each).__name__ for each in args)
    opaque = _UNKNOWN_REACH if has_descriptors else ""
    early_reads = partial(_early_reads, kernel, tensors[0].device)
    return TorchOp(kernel, label, launch, read + written, written, True, opaque, early_reads=early_reads)


def _early_reads(kernel: Any, device: Any) -> list[Any] | None:
    extension = extensions.get(device)
    waits = extension is not None and extension.waits_at_entry(compat.ptx_of(kernel, device.index))
    return [] if waits else None


def _describe_handwritten(kernel: Any, launch: Callable[[], Any], args: Any, kwargs: Any) -> TorchOp:
    """Describe a launch of the program's kernel. Its writes are known once the launch has compiled it."""
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    tensors = tensors_in(values.values())

    def run() -> Any:
        compiled = launch()
        writes = pointer_writes(compiled) if hasattr(compiled, "asm") else None
        if writes is not None and all(torch.is_tensor(values.get(name)) for name in writes):
            operation.written = [values[name] for name, is_written in writes.items() if is_written]
            operation.opaque = ""
        return compiled

    operation = TorchOp(kernel, kernel.fn.__name__, run, tensors, tensors, False, _UNKNOWN_REACH)
    operation.may_overrun = True
    return operation


def pointer_writes(compiled: Any) -> dict[str, bool] | None:
    """Whether a kernel writes through each of its pointers, by name. None if it may touch anything else."""
    if compiled not in _analysed:
        _analysed[compiled] = _analyse(compiled.asm.get("ptx", ""), compiled.src.signature)
    return _analysed[compiled]


def _analyse(ptx: str, signature: dict[str, Any]) -> dict[str, bool] | None:
    from infinirt_core.backends.ptx.unit import read_ptx  # Few programs need it.

    unit = read_ptx(ptx.encode())
    if unit is None or len(unit.kernels) != 1 or not all(type(each) is str for each in signature.values()):
        return None
    info = unit.describe(*unit.kernels)
    names = [name for name, kind in signature.items() if kind.startswith("*")]
    pointers = [each for each in info.params or () if "pointer" in each.kinds]
    # Triton adds pointers to scratch memory after the kernel's own.
    uses_more = any(each.reads or each.writes for each in pointers[len(names) :])
    has_descriptors = any("tensordesc" in kind.lower() for kind in signature.values())
    if info.opaque or info.stateful or uses_more or has_descriptors or len(pointers) < len(names):
        return None
    return {name: each.writes for name, each in zip(names, pointers, strict=False)}
