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

from infinirt_core._engine.param import Param
from infinirt_core._kernels.launch import strided
from infinirt_core._kernels.triton_keys import as_pointer
from infinirt_core.plugin.errors import ArgumentTypeError, CompileError, StateError, UnsupportedError

_WARP = 32
_ALIGNED = [["tt.divisibility", 16]]
# A `Param` is compiled for as this, which is neither 1 nor a multiple of 16.
_ANY_VALUE = 3
# PTX has these as plain bits. Triton's own launcher cuts a bfloat16 short, and does not round it.
_HALVES: dict[str, Callable[[Any], object]] = {
    "fp16": partial(struct.pack, "e"),
    "bf16": lambda value: struct.pack("f", value)[2:],
}


class Argument(NamedTuple):
    """A launch's value: the item at the indices `path` in the argument `name`, passed through `convert`."""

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
    """Compiles one function, for each kind of arguments."""

    def __init__(self, function: Any, architecture: int) -> None:
        self._function, self.params = function, {each.name: each for each in function.params}
        self._target = GPUTarget("cuda", architecture, _WARP)
        self._backend = make_backend(self._target)
        self._binder = create_function_from_signature(function.signature, function.params, self._backend)

    def compile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TritonCode:
        function = self._function
        names = *self.params, *[""] * len(args)
        args = [self._typed(name, each) for name, each in zip(names, args, strict=False)]
        kwargs = {name: self._typed(name, each) for name, each in kwargs.items()}
        try:
            named, specialization, options = self._binder(*args, **kwargs)
        except (TypeError, OverflowError, KeyError) as error:
            reason = str(error).replace("dynamic_func() ", "")
            raise ArgumentTypeError(f"the arguments do not fit {function.__name__}: {reason}") from error
        kwargs = {**kwargs, "debug": kwargs.get("debug", function.debug) or triton.knobs.runtime.debug}
        try:
            options, signature, constants, attributes = function._pack_args(
                self._backend, kwargs, named, specialization, options
            )
        except (AssertionError, KeyError) as error:
            raise ArgumentTypeError(f"the options do not fit {function.__name__}: {error}") from error
        if any(each not in ([], _ALIGNED) for each in attributes.values()):
            raise UnsupportedError(f"Triton {triton.__version__} specialises on more than `key_of` knows")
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

    def _typed(self, name: str, value: Any) -> Any:
        """What tells Triton an argument's type and alignment."""
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)([self._typed("a tuple", each) for each in value])
        if type(value) is not Param:
            return as_pointer(value)
        param = self.params.get(name)
        if param is None or param.is_constexpr or (param.annotation_type or "*").startswith("*"):
            raise ArgumentTypeError(f"{name} takes a Param only if it has a scalar's type, such as tl.int32")
        return _ANY_VALUE

    def check_globals(self) -> None:
        """Raise if a global constant has changed, since Triton compiles its value into the code."""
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
