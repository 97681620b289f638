"""The result of one compilation, as the disk cache and `Module.image` hold it."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infinirt_core.backends.rtc.compiler import Compiler, Source
from infinirt_core.plugin.cache import cached_build
from infinirt_core.plugin.errors import CompileError
from infinirt_core.plugin.library import file_identity
from infinirt_core.plugin.records import KernelInfo, ParamInfo

if TYPE_CHECKING:
    from infinirt_core.backends.ptx.syntax import Module

# An image is the code, a NUL, a note in JSON, and this: a digest of all that, the note's size and a mark.
_TRAILER = struct.Struct("<16sQ16s")
_MARK = b"infinirt image 2"


class Unit:
    """`code` is a cubin, or PTX text. `notes` has the PTX, and what is known of each kernel and variable."""

    def __init__(self, code: bytes, notes: dict[str, Any]) -> None:
        self.code = code
        self._notes = notes
        self.ptx: str = notes.get("ptx") or code.decode()
        # Each kernel's and variable's symbol, and its name in C++.
        self.kernels: Mapping[str, str] = notes["kernels"]
        self.variables: Mapping[str, str] = notes["variables"]
        # The kernel that it was compiled to instantiate, if any.
        self.instance: str = notes["instance"]
        # Whether it was assembled with every rounding as the PTX gives it.
        self.is_exact: bool = notes["is_exact"]

    @cached_property
    def parsed(self) -> Module:
        from infinirt_core.backends.ptx.syntax import Module

        return Module(self.ptx)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.ptx.encode()).hexdigest()

    @cached_property
    def image(self) -> bytes:
        note = json.dumps(self._notes).encode()
        body = b"\0".join([self.code, note])
        return body + _TRAILER.pack(_digest(body), len(note), _MARK)

    def describe(self, symbol: str, **known: Any) -> KernelInfo:
        """A kernel, with what else the backend has come to know of it."""
        facts = self._notes["facts"][symbol]
        params = tuple(ParamInfo(**_with_tuples(each)) for each in facts["params"])
        return KernelInfo(**{**_with_tuples(facts), "params": params, **known})


def unit_in(image: bytes) -> Unit | None:
    """The unit that an image of ours holds, or None for another kind of image."""
    if not image.endswith(_MARK):
        return None
    body = image[: -_TRAILER.size]
    digest, size, _ = _TRAILER.unpack(image[-_TRAILER.size :].rjust(_TRAILER.size))
    if digest != _digest(body):
        raise CompileError("the image is damaged")
    return _split(body, size, image)


def read_ptx(image: bytes) -> Unit | None:
    """The unit of PTX that another compiler wrote, or None if the image is no PTX."""
    text = image.rstrip(b"\0").decode("utf-8-sig", errors="replace")
    if ".version" not in text or "\0" in text:
        return None
    key = ["ptx", text, *_analysers()]
    return _unpack(cached_build(key, lambda: [_analyse(b"", text, {}, "", False).image]))


def compile_unit(compiler: Compiler, source: Source, instance: str = "") -> Unit:
    """Compile source, or take it from the disk cache. `instance` is an expression for a kernel to add."""
    return _unpack(compiler.cached(source, [instance, *_analysers()], partial(_compile, compiler, source, instance)))


def _compile(compiler: Compiler, source: Source, instance: str) -> list[bytes]:
    from infinirt_core.backends.ptx.syntax import Module
    from infinirt_core.backends.rtc.signatures import find_signatures

    built = compiler.compile(source, [instance] if instance else [])
    ptx = built.outputs["PTX"].rstrip(b"\0").decode(errors="replace")
    parsed = Module(ptx)
    signatures = find_signatures(compiler, source, list(parsed.kernels))
    cubin = built.outputs.get("CUBIN", b"")
    return [_analyse(cubin, ptx, signatures, "".join(built.symbols), bool(cubin), parsed).image]


def _analyse(
    cubin: bytes,
    ptx: str,
    signatures: Mapping[str, Sequence[ParamInfo]],
    instance: str,
    is_exact: bool,
    parsed: Module | None = None,
) -> Unit:
    from infinirt_core.backends.ptx.access import is_program_variable
    from infinirt_core.backends.ptx.facts import describe
    from infinirt_core.backends.ptx.syntax import Module
    from infinirt_core.backends.rtc.names import demangle

    parsed = parsed or Module(ptx)
    kernels = parsed.kernels.items()
    notes = {
        "ptx": ptx if cubin else "",
        "kernels": {symbol: demangle(symbol) for symbol in parsed.kernels},
        "variables": {name: demangle(name) for name, each in parsed.variables.items() if is_program_variable(each)},
        "facts": {symbol: asdict(describe(parsed, each, signatures.get(symbol))) for symbol, each in kernels},
        "instance": instance,
        "is_exact": is_exact,
    }
    return Unit(cubin or ptx.encode(), notes)


def _unpack(outputs: Sequence[bytes]) -> Unit:
    """The cache has checked the image's bytes."""
    (image,) = outputs
    return _split(image[: -_TRAILER.size], _TRAILER.unpack(image[-_TRAILER.size :])[1], image)


def _split(body: bytes, size: int, image: bytes) -> Unit:
    unit = Unit(body[: -size - 1], json.loads(body[-size:]))
    unit.image = image
    return unit


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:16]


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if type(value) is list else value for name, value in fields.items()}


@cache
def _analysers() -> list[str]:
    """A unit on disk is stale once one of these files has changed."""
    return [file_identity(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
