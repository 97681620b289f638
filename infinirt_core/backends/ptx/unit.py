"""The result of one compilation, as the disk cache and `Module.image` hold it."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, cached_property, partial
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infinirt_core.backends.rtc.compiler import Compiler, Source, stored_params
from infinirt_core.plugin.cache import cached_outputs, digest_of_files
from infinirt_core.plugin.errors import CompileError, Error
from infinirt_core.plugin.records import KernelInfo, ParamInfo

if TYPE_CHECKING:
    from infinirt_core.backends.ptx.syntax import Module

# An image is a cubin, if any, the PTX, a NUL, notes in JSON, and this: a digest of all that, the sizes of the
# cubin and the PTX, and a mark.
_TRAILER = struct.Struct("<16sQQ16s")
_MARK = b"infinirt image 2"


class Unit:
    """One compilation, read from its `image`. `code` is what a driver loads: a cubin, or else the PTX."""

    def __init__(self, image: bytes) -> None:
        _, cubin_size, ptx_size, _ = _TRAILER.unpack(image[-_TRAILER.size :])
        self.image, self._text = image, image[cubin_size : cubin_size + ptx_size]
        self.code = image[:cubin_size] or self._text
        # Whether it was assembled with every rounding as the PTX gives it.
        self.is_exact = bool(cubin_size)
        notes = json.loads(image[cubin_size + ptx_size + 1 : -_TRAILER.size].decode())
        self._facts: Mapping[str, Any] = notes["facts"]
        # Each kernel's and variable's symbol, and its name in C++.
        self.kernels: Mapping[str, str] = notes["kernels"]
        self.variables: Mapping[str, str] = notes["variables"]
        # The kernel that it was compiled to instantiate, if any.
        self.instance: str = notes["instance"]
        self.log: str = notes.get("log", "")

    @cached_property
    def ptx(self) -> str:
        return self._text.decode()

    @cached_property
    def parsed(self) -> Module:
        from infinirt_core.backends.ptx.syntax import Module

        return Module(self.ptx)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._text).hexdigest()

    def describe(self, symbol: str, **known: Any) -> KernelInfo:
        """Describe a kernel. `known` has the fields that the backend has learned since, such as `handle`."""
        facts = self._facts[symbol]
        params = stored_params(facts["params"])
        shapes = {name: tuple(facts[name]) for name in ("block", "cluster") if facts[name]}
        return KernelInfo(**{**facts, "params": params, **shapes, **known})


@contextmanager
def reading_ptx() -> Iterator[None]:
    """Turn the errors that malformed operands or modifiers cause in this block into `CompileError`."""
    try:
        yield
    except Error:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CompileError(f"the PTX is malformed, or not understood: {error!r:.500}") from error


def unit_in(image: bytes) -> Unit | None:
    """Return the unit in a stored `module.image`, or None for any other kind of image."""
    if not image.endswith(_MARK):
        return None
    body = image[: -_TRAILER.size]
    digest, cubin_size, ptx_size, _ = _TRAILER.unpack(image[-_TRAILER.size :].rjust(_TRAILER.size))
    # The digest does not cover the sizes.
    if digest != _digest(body) or cubin_size + ptx_size != body.rfind(b"\0"):
        raise CompileError("the image is damaged")
    return Unit(image)


def read_ptx(image: bytes) -> Unit | None:
    """Analyse PTX that another compiler wrote. Return None if the image is not PTX."""
    # This is how a text file is read, so any line ends are taken.
    text = TextIOWrapper(BytesIO(image.rstrip(b"\0")), "utf-8-sig", errors="replace").read()
    if ".version" not in text or "\0" in text:
        return None
    return Unit(*cached_outputs(["ptx", text, _analysers()], partial(_analyse, text)))


def _analyse(ptx: str) -> list[bytes]:
    from infinirt_core.backends.ptx.syntax import Module
    from infinirt_core.backends.ptx.validation import check_names

    with reading_ptx():
        check_names(parsed := Module(ptx))
        return [_image(b"", ptx, parsed, {})]


def compile_unit(compiler: Compiler, source: Source, instance: str = "") -> Unit:
    """Compile source, or take it from the disk cache. `instance` is an expression for a kernel to add."""
    return Unit(
        *compiler.cached(source, [instance, _analysers()], partial(_compile, compiler, source, instance))
    )


def _compile(compiler: Compiler, source: Source, instance: str) -> list[bytes]:
    from infinirt_core.backends.ptx.syntax import Module
    from infinirt_core.backends.rtc.signatures import find_signatures

    built = compiler.compile(source, [instance] if instance else [])
    parsed = Module(ptx := built.outputs["PTX"].rstrip(b"\0").decode(errors="replace"))
    signatures = find_signatures(compiler, source, list(parsed.kernels))
    cubin = built.outputs.get("CUBIN", b"")
    return [_image(cubin, ptx, parsed, signatures, "".join(built.symbols), built.log)]


def _image(
    cubin: bytes,
    ptx: str,
    parsed: Module,
    signatures: Mapping[str, Sequence[ParamInfo]],
    instance: str = "",
    log: str = "",
) -> bytes:
    from infinirt_core.backends.ptx.access import is_program_variable
    from infinirt_core.backends.ptx.facts import describe
    from infinirt_core.backends.rtc.names import demangle

    kernels = parsed.kernels.items()
    notes = {
        "kernels": {symbol: demangle(symbol) for symbol in parsed.kernels},
        "variables": {
            name: demangle(name) for name, each in parsed.variables.items() if is_program_variable(each)
        },
        "facts": {symbol: asdict(describe(parsed, each, signatures.get(symbol))) for symbol, each in kernels},
        "instance": instance,
        "log": log,
    }
    body = cubin + ptx.encode() + b"\0" + json.dumps(notes).encode()
    return body + _TRAILER.pack(_digest(body), len(cubin), len(ptx.encode()), _MARK)


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:16]


@cache
def _analysers() -> str:
    """Return a digest of this package's files, so that a change to them invalidates cached units."""
    return digest_of_files(Path(__file__).parent.glob("*.py"))
