"""Launches Triton's functions as kernels of ours."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

from infinirt_core._api.module import Kernel
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._api.tuning import fastest
from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.param import Param
from infinirt_core._interop.libraries import library_of
from infinirt_core._kernels.declarations import Access
from infinirt_core._kernels.triton_keys import key_of, values_of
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

_OUR_TYPES = {int, float, bool, type(None), TensorView, Param}


class _Specialization:
    """Loaded code, for calls that pass the arguments `names` in that order."""

    def __init__(
        self, device: Device, code: TritonCode, names: Sequence[str], defaults: dict[str, Any]
    ) -> None:
        # Triton promises no bits of a product, so the CPU is spared the slow sums of an H100's tensor cores.
        ptx = code.ptx.replace("mma.sync.", "mma.rn.sync.") if device.type == "cpu" else code.ptx
        self.kernel, self._code = device.load(ptx).kernel(code.name), code
        if code.shared_bytes > (most := self.kernel.resources.max_dynamic_shared_bytes):
            raise ResourceLimitError(
                f"{code.name} needs {code.shared_bytes} bytes of shared memory, and {device} has {most}; "
                "use smaller blocks or fewer stages"
            )
        self._names, self._defaults = (*names, *defaults), tuple(defaults.values())
        self._sources = [(self._names.index(name), path, convert) for name, path, convert in code.parameters]
        self._scratch: list[Any] = [None] * (len(self.kernel.params) - len(self._sources))

    def written(self, arguments: tuple[Any, ...]) -> list[Any]:
        values = zip(values_of(arguments + self._defaults, self._sources), self.kernel.params, strict=False)
        return [value.view for value, access in values if access in (Access.Out, Access.InOut)]

    def queue(self, grid: Any, arguments: tuple[Any, ...], stream: Stream) -> None:
        kernel, code, scratch = self.kernel, self._code, self._scratch
        arguments += self._defaults
        if callable(grid):
            grid = call_back(grid, dict(zip(self._names, arguments, strict=True)))
        if code.blocks > 1:
            grid = grid[0] * code.blocks, *grid[1:]
        if code.scratch_bytes:
            scratch = [kernel.device.alloc(code.scratch_bytes * prod(grid)), *scratch[1:]]
        values = values_of(arguments, self._sources) + scratch
        block, shared = kernel.max_threads, code.shared_bytes
        stream.launch(kernel, grid, block, *values, shared=shared, cooperative=code.is_cooperative)


# Code, and the arguments to launch it with.
_Launch: TypeAlias = tuple[_Specialization, tuple[Any, ...]]


class TritonKernel:
    """What `Device.triton` returns. `kernel[grid]` gives the function that launches it."""

    def __init__(self, device: Device, decorators: list[Any], function: Any) -> None:
        from infinirt_core._kernels.triton_compiler import TritonCompiler

        self._device, self._decorators = device, decorators
        self._compiler = TritonCompiler(function, device._driver.call("ptx_architecture"))
        self._params = self._compiler.params
        # By the count of positional arguments and the others' names: which are constants, and the code.
        self._forms: dict[object, tuple[tuple[bool, ...], dict[object, _Specialization]]] = {}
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
        if self._decorators:
            code, arguments = self._prepare(stream, grid, args, kwargs, 0, True)
        else:
            code, arguments = self._specialize(args, kwargs)
        code.queue(grid, arguments, stream)
        if must_wait:
            stream.synchronize()
        return code.kernel

    def _stream_for(self, arguments: Sequence[Any]) -> tuple[Stream, bool]:
        """The stream, and whether the launch must be waited for."""
        device, context = self._device, self._device._context
        if (array := _first_foreign_array(arguments)) is None:
            return device.default_stream, False
        if context.has_host_access:
            return device.default_stream, not device.default_stream.is_capturing
        library = library_of(type(array))
        handle = library and library.current_stream(context.dlpack_type, context.index)
        if handle == LEGACY_STREAM:
            return _legacy_stream(device), False
        return device.wrap_stream(handle) if handle else device.default_stream, False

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
            return self._specialize(args, kwargs)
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
                self._configs.setdefault(key, self._tune(stream, grid, configs, with_config))
        return with_config(self._configs[key], is_real)

    def _tune(
        self, stream: Stream, grid: Any, configs: Sequence[Any], prepare: Callable[[Any], _Launch]
    ) -> Any:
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
                launches[config] = code, _ = prepare(config)
            except (CompileError, ResourceLimitError) as error:
                refusal = error
                continue
            if not may_time or Access.Ptr in code.kernel.params:
                return next(iter(launches))
        if not launches:
            raise refusal
        if len(launches) == 1:
            return next(iter(launches))
        written = {id(each): each for code, given in launches.values() for each in code.written(given)}
        candidates = {config: partial(code.queue, grid, given) for config, (code, given) in launches.items()}
        return fastest(stream, candidates, written.values())

    def _specialize(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Launch:
        self._compiler.check_globals()
        form, arguments = (len(args), *kwargs), (*args, *kwargs.values())
        are_constant, known = self._forms.get(form) or self._add_form(form)
        key = key_of(arguments, are_constant)
        try:
            return known[key], arguments
        except TypeError as error:
            raise ArgumentTypeError(f"an argument is neither a tensor nor a constant: {error}") from error
        except KeyError:
            pass
        with self._compiling:
            if key not in known:
                code, names = self._compiler.compile(args, kwargs), self._names_in(form)
                defaults = {name: each.default for name, each in self._params.items() if name not in names}
                known[key] = _Specialization(self._device, code, names, defaults)
        return known[key], arguments

    def _names_in(self, form: tuple[Any, ...]) -> list[str]:
        count, *keywords = form
        names = [*self._params, *[""] * count]  # Surplus arguments have no name, and Triton refuses them.
        return [*names[:count], *keywords]

    def _add_form(self, form: tuple[Any, ...]) -> tuple[tuple[bool, ...], dict[object, _Specialization]]:
        """Note which arguments of a new form of call are constants. Triton's options count as such."""
        params = map(self._params.get, self._names_in(form))
        return self._forms.setdefault(form, (tuple(each is None or each.is_constexpr for each in params), {}))


def triton_kernel(device: Device, function: Any) -> TritonKernel:
    """The function's `TritonKernel` for a device. The function holds it, so that the two die together."""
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


def _first_foreign_array(values: Sequence[Any]) -> Any:
    for each in values:
        if type(each) not in _OUR_TYPES:
            found = _first_foreign_array(each) if isinstance(each, tuple) else each
            if hasattr(found, "__dlpack__"):
                return found
    return None


@cache
def _legacy_stream(device: Device) -> Stream:
    """The default stream, wrapped once. Any other may be destroyed, so its wrapper is not kept."""
    return device.wrap_stream(0)
