# cython: annotation_typing=False, binding=True
"""Describes one operation that a watch has seen: the memory that it touches, and the line that called it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch

from infinirt_core import Source
from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.schemas import Schema, extensions
from infinirt_core.libraries.torch.storages import Storage, Tensor, tensors_in
from infinirt_core.plugin.arrays import READ, WRITE

CONVERSIONS = {"_to_copy", "to", "type_as"}
# The modules that a node's line is never in.
_MACHINERY = ("torch.", "triton.", "infinirt_core.", "contextlib")
_MODULE_CALL, _MODULE_GLOBALS = compat.MODULE_CALL, vars(torch.nn.modules.module)


class Use(NamedTuple):
    """An operation's use of `length` bytes from `start` in a storage, which `is_new` if it is a result's."""

    storage: Storage
    address: int
    nbytes: int
    mode: int
    is_new: bool
    start: int
    length: int
    dtype: Any


@dataclass(slots=True)
class TorchOp:
    """An operation or a kernel that is about to run on the device. `kind` is the same for each run of it.

    It may read all of `tensors`, and writes those in `written` and its new results. With `only_writes`, those
    in `written` may have been allocated for it, unseen, and are not read unless `tensors` has them twice.
    """

    kind: object
    label: str
    run: Callable[[], Any]
    tensors: list[Tensor]
    written: list[Tensor]
    only_writes: bool
    opaque: str
    # None for a Triton kernel.
    schema: Schema | None = None
    draws: bool = False
    generator: Any = None
    # Whether this is a kernel of the program's, which may index outside the views that it is given.
    may_overrun: bool = False
    # For an eager function, the `state` of its `EagerCall`, and otherwise None.
    state: Any = None
    # After the run, this gives the tensors that the kernel reads before it waits, or None if it may not wait.
    early_reads: Callable[[], Sequence[Tensor] | None] | None = None

    def is_differentiated(self) -> bool:
        """Whether autograd records it. A cast does not count: autocast tracks those under `no_grad` too."""
        if not torch.is_grad_enabled() or (self.schema is not None and self.schema.name in CONVERSIONS):
            return False
        return any(each.requires_grad for each in self.tensors)

    def uses(self, result: Any) -> list[Use]:
        tensors = [(each, READ | WRITE, False) for each in self.written]
        tensors += [(each, READ, False) for each in self.tensors]
        tensors += [
            (each, READ | WRITE, True) for each in tensors_in([result]) if each.layout is torch.strided
        ]
        # A kernel is given an address, and may index outside the view that it came from.
        is_exact = self.schema is not None and not self.schema.reaches_whole_storage
        found, given = [], set()
        for tensor, mode, is_result in tensors:
            storage = tensor.untyped_storage()
            address, nbytes = storage.data_ptr(), storage.nbytes()
            if nbytes and not (is_result and address in given):
                is_part = is_exact and not is_result and tensor.nbytes < nbytes and tensor.is_contiguous()
                start, length = (tensor.data_ptr(), tensor.nbytes) if is_part else (address, nbytes)
                use = storage, address, nbytes, mode, is_result, start, length, tensor.dtype
                found.append(tuple.__new__(Use, use))  # A named tuple's constructor is a Python function.
            if not is_result:
                given.add(address)
        return found


def operation_for(op: Any, schema: Schema, args: Any, kwargs: Any, tensors: list[Tensor]) -> TorchOp:
    draws = schema.draws(args, kwargs)
    return TorchOp(
        op,
        schema.label,
        partial(schema.call_for(tensors), *args, **kwargs),
        tensors,
        schema.written(args, kwargs) if schema.is_aten or schema.is_kernel else tensors,
        schema.only_writes,
        schema.opaque,
        schema,
        draws,
        schema.argument("generator", args, kwargs) if draws else None,
        early_reads=partial(extensions[tensors[0].device].early_reads, args) if schema.is_kernel else None,
    )


def note_external(external: dict[int, tuple[Storage, int]], use: Use) -> None:
    """Add a use to a table of the storages from before a capture, each with its mode, by their addresses."""
    _, earlier_mode = external.get(use.address, (None, 0))
    external[use.address] = use.storage, use.mode | earlier_mode


@cache
def _is_machinery(module: object) -> bool:
    return f"{module}.".startswith(_MACHINERY)


def locate() -> tuple[Source, Any]:
    """Return the innermost line that is not PyTorch's or ours, and the innermost module being called."""
    frame: FrameType | None = sys._getframe()
    source = module = None
    while frame is not None and (source is None or module is None):
        variables = frame.f_globals
        if variables is _MODULE_GLOBALS:
            if module is None and frame.f_code is _MODULE_CALL:
                module = frame.f_locals["self"]
        elif source is None and not _is_machinery(variables.get("__name__")):
            source = Source(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return source or Source("<unknown>", 0), module


def users_line() -> Source:
    source, _ = locate()
    return source
