"""Has Triton compile a function to PTX, as it would for a GPU of its own. All its private names are here."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.errors import TritonError
from triton.runtime.jit import create_function_from_signature

from infinirt_core._kernels.launch import strided
from infinirt_core.plugin.errors import (
    ArgumentTypeError,
    CompileError,
    StateError,
    UnsupportedError,
)

_WARP = 32
# PTX has these as plain bits. Triton's own launcher cuts a bfloat16 short, and does not round it.
_HALVES: dict[str, Callable[[Any], object]] = {
    "fp16": partial(struct.pack, "e"),
    "bf16": lambda value: struct.pack("f", value)[2:],
}


class Argument(NamedTuple):
    """It lies at the indices `path` within the argument `name`. `convert` makes of it what a launch takes."""

    name: str
    path: tuple[int, ...]
    convert: Callable[[Any], object] | None


@dataclass(frozen=True)
class TritonCode:
    """One specialisation. Pointers to scratch memory follow its `parameters`. A program has `blocks`."""

    ptx: str
    name: str
    parameters: list[Argument]
    shared_bytes: int
    scratch_bytes: int
    blocks: int
    is_cooperative: bool


class TritonCompiler:
    """A tensor among the arguments is anything with a `dtype` and a `data_ptr`."""

    def __init__(self, function: Any, architecture: int) -> None:
        self._function = function
        self._target = GPUTarget("cuda", architecture, _WARP)
        self._backend = make_backend(self._target)
        self._binder = create_function_from_signature(function.signature, function.params, self._backend)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """Return the arguments by name, and a key that calls share if the same code serves them."""
        try:
            named, specialization, options = self._binder(*args, **kwargs)
        except (TypeError, OverflowError) as error:
            reason = str(error).replace("dynamic_func() ", "")
            raise ArgumentTypeError(
                f"the arguments do not fit {self._function.__name__}: {reason}"
            ) from error
        # The types tell the constants 1, 1.0 and True apart.
        return named, (*specialization, *options.items(), *map(type, named.values()))

    def compile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TritonCode:
        function = self._function
        named, specialization, options = self._binder(*args, **kwargs)
        kwargs = {**kwargs, "debug": kwargs.get("debug", function.debug) or triton.knobs.runtime.debug}
        try:
            options, signature, constants, attributes = function._pack_args(
                self._backend, kwargs, named, specialization, options
            )
        except (AssertionError, KeyError) as error:
            raise ArgumentTypeError(f"the options do not fit {function.__name__}: {error}") from error
        parameters = [each for name, kind in signature.items() for each in _parameters(name, (), kind)]
        source = ASTSource(function, signature, constants, attributes)
        try:
            compiled = triton.compile(source, target=self._target, options=vars(options))
        except TritonError as error:
            raise CompileError(f"{function.__name__}: {error}") from error
        facts = compiled.metadata
        return TritonCode(
            compiled.asm["ptx"],
            facts.name,
            parameters,
            facts.shared,
            facts.global_scratch_size,
            facts.num_ctas,
            facts.launch_cooperative_grid,
        )

    def check_globals(self) -> None:
        """Triton compiles the values of global constants into the code."""
        for (name, _), (value, scope) in self._function.used_global_vals.items():
            if name not in scope or (scope[name] is not value and scope[name] != value):
                raise StateError(
                    f"the global {name} has changed since {self._function.__name__} was compiled"
                )


def _parameters(name: str, path: tuple[int, ...], kind: str | tuple[Any, ...]) -> Iterator[Argument]:
    """What an argument of this type passes at run time."""
    if isinstance(kind, tuple):
        for index, each in enumerate(kind):
            yield from _parameters(name, (*path, index), each)
    elif kind.startswith("tensordesc"):
        raise UnsupportedError(f"{name} is a TensorDescriptor; use tl.make_tensor_descriptor in the kernel")
    elif kind != "constexpr":
        yield Argument(name, path, strided if kind.startswith("*") else _HALVES.get(kind))
