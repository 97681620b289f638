# cython: annotation_typing=False, binding=True
"""The state that PyTorch's native code reads, where no Python instruction shows it."""

from __future__ import annotations

import ast
import ctypes
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeAlias

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.storages import Tensor, has_memory, is_dense, span_of
from infinirt_core.libraries.torch.training.following import HOOKS, REPORTED
from infinirt_core.libraries.torch.training.optimizers import STATEFUL
from infinirt_core.plugin.arrays import Following

Read: TypeAlias = tuple[str, Any, Any]

MOST_COMPARED_BYTES = 64 << 10
_LAYOUT = (
    "shape dtype device ndim layout itemsize nbytes names data T mT H mH real imag output_nr "
    "is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia is_maia is_ipu is_vulkan is_mkldnn is_quantized "
    "is_nested is_sparse is_sparse_csr"
)


def following() -> Following:
    # transfer_to_npu replaces `torch.Generator` by a subclass, which has none of the methods itself.
    generators = [each for each in vars(type(torch.default_generator)).values() if callable(each)]
    return Following(
        values=(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
        weights=(torch.nn.Parameter,),
        layout=frozenset(_LAYOUT.split()),
        guarded=("requires_grad", "is_leaf", "grad_fn", *HOOKS),
        setters={torch.Tensor.requires_grad_: "requires_grad"},
        owners=(torch.nn.Module,),
        getters=compat.SETTING_GETTERS,
        impure=[*generators, *compat.IMPURE],
        unhooked=compat.without_function_modes,
        unwatched=compat.MACHINERY,
        reported=REPORTED,
        stateful=STATEFUL,
    )


def fingerprint(value: Any, host_is_device: bool) -> Callable[[Any], object] | None:
    if not isinstance(value, torch.Tensor):
        is_script = isinstance(value, (torch.ScriptModule, torch.ScriptMethod))
        return partial(_script_state, _script_names(getattr(value, "owner", value))) if is_script else None
    if not has_memory(value):
        is_strided = value.layout is torch.strided and not value.is_nested
        return _inner_layouts if is_strided and hasattr(value, "__tensor_flatten__") else id
    if value.is_cpu and not host_is_device:
        return _host_values
    # DLPack has no word for a lazy conjugate, whose imaginary part is a lazily negated view with gaps.
    may_be_lazy = value.is_complex() or value.is_neg() or value.stride()[-1:] == (2,)
    return None if value.device.type in ("cpu", "cuda") and not may_be_lazy else _layout_of


def _layout_of(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _inner_layouts(wrapper: Tensor) -> object:
    inner = [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]
    return [(fingerprint(each, True) or _layout_of)(each) for each in inner if isinstance(each, torch.Tensor)]


def _host_values(tensor: Tensor) -> object:
    """Fingerprint a host tensor's values, which Python can read with no operation, as `tolist` does."""
    if not tensor.is_cpu:
        return None
    # NumPy writes the memory that it shares, which is not resizable, with no new version.
    span = span_of(tensor)
    if tensor.data_ptr() and (span <= MOST_COMPARED_BYTES or not tensor.untyped_storage().resizable()):
        return _layout_of(tensor), ctypes.string_at(tensor.data_ptr(), span)
    return _layout_of(tensor), tensor.is_inference() or compat.version_of(tensor)


def _script_names(module: Any) -> dict[str, Any]:
    """Map each attribute of a TorchScript module to None, or for a submodule, to its own such map."""
    found = compat.script_members(module)
    children = {name: _script_names(child) for name, child in found["named_children"]}
    return {name: None for name, _ in found["named_attributes"]} | children


def _script_state(names: dict[str, Any], value: Any) -> list[object]:
    module = value.owner if type(value) is torch.ScriptMethod else value
    return [
        _comparable(module.getattr(name)) if inner is None else _script_state(inner, module.getattr(name))
        for name, inner in names.items()
    ]


def _comparable(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return (_layout_of(value), value.requires_grad) if is_dense(value) else id(value)
    if isinstance(value, (list, tuple, dict)):
        return list(map(_comparable, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, (int, float, str, torch.dtype, torch.device)) else type(value)


def hidden_reads(frame: FrameType) -> Iterable[Read] | None:
    """Report what Dynamo's guards, which are C++, read before it ran its code in a function's place."""
    if (entrance := compat.compilers_entrance()) is None:
        return None
    if frame.f_code is entrance:
        return [("set-up", "it is compiled", None)]
    if frame.f_code in (random.Random.getstate.__code__, random.Random.setstate.__code__):
        return [("set-up", "", None)]  # Dynamo keeps Python's generator as it was round a compilation.
    if (origin := compat.origin_of(frame.f_code)) is None:
        return None
    original, manager = origin
    if not hasattr(manager, "infinirt_sources"):
        manager.infinirt_sources = _Sources(manager)
    return [("function", original, None), *manager.infinirt_sources.reads(frame)]


class _Sources:
    """The expressions that one of Dynamo's guards checks, as steps that share their starts."""

    def __init__(self, manager: Any) -> None:
        self._scope = dict(manager.closure_vars or {})
        # Each step is a kind, the number of the step that gives its owner, and a name, a key or code.
        self._steps: list[tuple[str, int, Any]] = []
        self._numbers: dict[object, int] = {}
        pending = [manager.root]
        while pending:
            part = pending.pop()
            if isinstance(part, compat.DictGuardManager):
                pending += [each for pair in part.get_key_value_managers().values() for each in pair if each]
            pending += part.get_child_managers()
            try:
                self._add(ast.parse(part.get_source(), mode="eval").body)
            except SyntaxError:  # Some are only descriptions, of a part of what their parent checks.
                continue

    def _add(self, node: ast.expr) -> int:
        step: tuple[str, int, Any]
        if isinstance(node, ast.Attribute):
            step = "attribute", self._add(node.value), node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            step = "item", self._add(node.value), node.slice.value
        else:
            step = "code", 0, ast.unparse(node)
        if step not in self._numbers:
            self._numbers[step] = len(self._steps)
            is_code = step[0] == "code"
            self._steps.append(("code", 0, compile(str(step[2]), "<guard>", "eval")) if is_code else step)
        return self._numbers[step]

    def reads(self, frame: FrameType) -> Iterator[Read]:
        scope = self._scope | {"L": dict(frame.f_locals), "G": frame.f_globals}
        values: list[Any] = []
        for kind, owner, step in self._steps:
            try:
                if isinstance(step, CodeType):
                    value = eval(step, scope)
                else:
                    yield kind, values[owner], step
                    value = getattr(values[owner], step) if kind == "attribute" else values[owner][step]
            except Exception:
                value = None
            values.append(value)
            # A guard also checks a container's length and keys, and that an object lacks an attribute.
            is_container = isinstance(value, (dict, list, set, tuple))
            if is_container and value is not frame.f_globals and not _is_namespace(value):
                yield "contents", value, None
            elif isinstance(value, torch.nn.Module):
                yield "attribute", value, "__dict__"
                yield "contents", value.__dict__, None


def _is_namespace(value: Any) -> bool:
    """Whether a value is the dict of a module's variables, which change too often to be read whole."""
    name = dict.get(value, "__name__") if isinstance(value, dict) else None
    module = sys.modules.get(name) if isinstance(name, str) else None
    return isinstance(module, ModuleType) and vars(module) is value
