"""Launches Triton's functions as kernels of ours."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from math import prod
from operator import getitem
from typing import TYPE_CHECKING, Any

from infinirt_core._api.importing import from_dlpack
from infinirt_core._api.module import Kernel
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._api.tuning import fastest
from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.param import Param
from infinirt_core._interop.libraries import library_of
from infinirt_core._kernels.declarations import Access
from infinirt_core.plugin.callbacks import call_back
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    Error,
    ResourceLimitError,
    UnsupportedError,
)
from infinirt_core.plugin.records import LEGACY_STREAM

if TYPE_CHECKING:
    from infinirt_core._api.device import Device
    from infinirt_core._kernels.triton_compiler import TritonCode

_SCALARS = {int, float, bool, str, type(None)}
# A `Param` is compiled for as this, which Triton does not specialise on as it does on 1 and 16.
_ANY_VALUE = 3


class _Pointer:
    """One of our tensors, for Triton's compiler. Its own `data_ptr` would lend its memory out."""

    __slots__ = "dtype", "tensor"

    def __init__(self, tensor: TensorView) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype

    def data_ptr(self) -> int:
        return int(self.tensor._low + self.tensor._below)


@dataclass(slots=True)
class _Launch:
    kernel: Kernel
    code: TritonCode
    grid: Any
    values: list[Any]

    def queue(self, stream: Stream) -> None:
        kernel, code, grid = self.kernel, self.code, self.grid
        if code.blocks > 1:
            grid = grid[0] * code.blocks, *grid[1:]
        scratch: list[Any] = [None] * (len(kernel.params) - len(self.values))
        if code.scratch_bytes:
            scratch[0] = kernel.device.alloc(code.scratch_bytes * prod(grid))
        stream.launch(
            kernel,
            grid,
            kernel.max_threads,
            *self.values,
            *scratch,
            shared=code.shared_bytes,
            cooperative=code.is_cooperative,
        )


class TritonKernel:
    """What `Device.triton` returns. `kernel[grid]` gives the function that launches it."""

    def __init__(self, device: Device, decorators: list[Any], function: Any) -> None:
        from infinirt_core._kernels.triton_compiler import TritonCompiler

        self._device, self._decorators = device, decorators
        self._params = {each.name: each for each in function.params}
        self._compiler = TritonCompiler(function, device._driver.call("ptx_architecture"))
        self._loaded: dict[object, tuple[Kernel, TritonCode]] = {}
        self._configs: dict[object, Any] = {}
        self._compiling = threading.RLock()

    def __getitem__(self, grid: Any) -> Callable[..., Kernel]:
        return partial(self.launch, grid)

    def launch(self, grid: Any, /, *args: Any, stream: Any = None, **kwargs: Any) -> Kernel:
        """Queue the function on `grid`, a tuple or a function of the arguments, and return the `Kernel` used.

        `args` and `kwargs` are as for Triton, with its options such as `num_warps`. The work keeps its
        tensors alive. With no `stream`, it goes to their library's current stream, or to the default stream.
        On the CPU, such a launch on another library's arrays is waited for.

        A function that Triton refuses raises `CompileError`, and one that needs too much shared memory
        `ResourceLimitError`. Other errors are those of `Stream.launch`.
        """
        if "stream" in self._params and stream is not None:
            kwargs["stream"], stream = stream, None
        must_wait = False
        if stream is None:
            stream, must_wait = self._stream_for((*args, *kwargs.values()))
        elif not isinstance(stream, Stream):
            wrong_type(stream, "stream", "a Stream")
        launch = self._prepare(stream, grid, args, kwargs, 0, True)
        launch.queue(stream)
        if must_wait:
            stream.synchronize()
        return launch.kernel

    def _stream_for(self, arguments: Sequence[Any]) -> tuple[Stream, bool]:
        """The stream, and whether the launch must be waited for."""
        device, context = self._device, self._device._context
        stream = device.default_stream
        for each in _leaves(arguments):
            if type(each) is TensorView or not hasattr(each, "__dlpack__"):
                continue
            if context.has_host_access:
                return stream, not stream.is_capturing
            library = library_of(type(each))
            if handle := library and library.current_stream(context.dlpack_type, context.index):
                return _legacy_stream(device) if handle == LEGACY_STREAM else device.wrap_stream(
                    handle
                ), False
        return stream, False

    def _prepare(
        self,
        stream: Stream,
        grid: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        depth: int,
        is_real: bool,
    ) -> _Launch:
        """Apply the decorators from `depth` inwards, and compile. Hooks run only before a real launch."""
        if depth == len(self._decorators):
            return self._specialize(stream, grid, args, kwargs)
        decorator, named = self._decorators[depth], dict(zip(self._params, args, strict=False))
        if not hasattr(decorator, "configs"):
            for name, heuristic in decorator.values.items():
                kwargs = {**kwargs, name: call_back(heuristic, {**named, **kwargs})}
            return self._prepare(stream, grid, args, kwargs, depth + 1, is_real)

        def with_config(config: Any, is_real: bool = False) -> _Launch:
            if clashes := kwargs.keys() & config.kwargs.keys():
                raise ArgumentTypeError(f"{', '.join(clashes)} is given, and is also tuned")
            every = {**kwargs, **config.all_kwargs()}
            if is_real and config.pre_hook is not None:
                call_back(config.pre_hook, {**named, **every})
            return self._prepare(stream, grid, args, every, depth + 1, is_real)

        given = {**named, **kwargs}
        dtypes = [str(each.dtype) for each in given.values() if hasattr(each, "dtype")]
        key = depth, *(given.get(name) for name in decorator.keys), *dtypes
        if key not in self._configs:
            configs, prune = decorator.configs, decorator.early_config_prune
            with self._compiling:
                configs = configs if prune is None else call_back(prune, configs, named, **kwargs)
                self._configs.setdefault(key, self._tune(stream, configs, with_config))
        return with_config(self._configs[key], is_real)

    def _tune(self, stream: Stream, configs: Sequence[Any], prepare: Callable[[Any], _Launch]) -> Any:
        """The fastest configuration, or where they cannot be timed safely, the first that fits."""
        context, queue = self._device._context, stream._use()
        queue.admit("a launch")
        is_captured = context.is_capturing() or queue.loan is not None
        # The CPU takes seconds to compile each, and a hook's effects cannot be undone.
        may_time = not (is_captured or context.has_host_access or any(each.pre_hook for each in configs))
        launches: dict[Any, _Launch] = {}
        refusal: Error = ArgumentError("no configuration is left to choose from")
        for config in configs:
            try:
                launches[config] = launch = prepare(config)
            except (CompileError, ResourceLimitError) as error:
                refusal = error
                continue
            if not may_time or Access.Ptr in launch.kernel.params:
                return next(iter(launches))
        if not launches:
            raise refusal
        if len(launches) == 1:
            return next(iter(launches))
        written = {
            id(value.view): value.view
            for each in launches.values()
            for value, access in zip(each.values, each.kernel.params, strict=False)
            if access in (Access.Out, Access.InOut)
        }
        return fastest(stream, {config: each.queue for config, each in launches.items()}, written.values())

    def _specialize(self, stream: Stream, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Launch:
        typed_args = [
            each if type(each) in _SCALARS else self._typed(stream, each, name)
            for each, name in zip(args, (*self._params, *args), strict=False)
        ]
        typed_kwargs = {name: self._typed(stream, each, name) for name, each in kwargs.items()}
        typed, key = self._compiler.bind(typed_args, typed_kwargs)
        self._compiler.check_globals()
        kernel, code = self._loaded.get(key) or self._load(key, typed_args, typed_kwargs)
        named = typed | dict(zip(self._params, args, strict=False)) | kwargs
        values = []
        for name, path, convert in code.parameters:
            value = reduce(getitem, path, named[name]) if path else named[name]
            values.append(convert(value) if convert and type(value) is not Param else value)
        return _Launch(kernel, code, call_back(grid, named) if callable(grid) else grid, values)

    def _typed(self, stream: Stream, value: Any, name: str) -> Any:
        """What tells Triton an argument's type and alignment."""
        if type(value) is TensorView:
            return _Pointer(value)
        if type(value) is Param:
            param = self._params.get(name)
            if (
                param is None
                or param.is_constexpr
                or not param.annotation_type
                or "*" in param.annotation_type
            ):
                raise ArgumentTypeError(f"{name} takes a Param only if it has a scalar's type, as `tl.int32`")
            return _ANY_VALUE
        if isinstance(value, tuple):
            items = [self._typed(stream, each, "a tuple") for each in value]
            return getattr(type(value), "_make", tuple)(items)
        if hasattr(value, "__dlpack__") and not hasattr(value, "data_ptr"):
            return _Pointer(from_dlpack(value, stream))
        return value

    def _load(self, key: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Kernel, TritonCode]:
        with self._compiling:
            if key not in self._loaded:
                code = self._compiler.compile(args, kwargs)
                kernel = self._device.load(code.ptx).kernel(code.name)
                if code.shared_bytes > (most := kernel.resources.max_dynamic_shared_bytes):
                    raise ResourceLimitError(
                        f"{code.name} needs {code.shared_bytes} bytes of shared memory, and "
                        f"{self._device} has {most}; use smaller blocks or fewer stages"
                    )
                self._loaded[key] = kernel, code
            return self._loaded[key]


def triton_kernel(device: Device, function: Any) -> TritonKernel:
    """The function holds its kernels, so that they go with it."""
    if (known := getattr(function, "_infinirt_kernels", {}).get(device)) is not None:
        return known  # type: ignore[no-any-return]
    device._context.need("triton")
    runtime, decorators, inner = sys.modules.get("triton.runtime"), [], function
    while runtime and isinstance(inner, (runtime.Autotuner, runtime.Heuristics)):
        decorators.append(inner)
        inner = inner.fn
    if type(inner).__name__ == "InterpretedFunction":
        raise UnsupportedError("a function that was defined with TRITON_INTERPRET=1 cannot be compiled")
    if runtime is None or not isinstance(inner, runtime.JITFunction):
        wrong_type(inner, "the function", "one from `triton.jit`")
    kernels: dict[Device, TritonKernel] = vars(function).setdefault("_infinirt_kernels", {})
    return kernels.setdefault(device, TritonKernel(device, decorators, inner))


def _leaves(values: Sequence[Any]) -> list[Any]:
    return [
        leaf
        for each in values
        if type(each) not in _SCALARS
        for leaf in (_leaves(each) if isinstance(each, tuple) else (each,))
    ]


@cache
def _legacy_stream(device: Device) -> Stream:
    """Any other stream may be destroyed, so its wrapper is not kept."""
    return device.wrap_stream(0)
