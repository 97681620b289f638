"""A vendor's run-time compiler: its description, and finding it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.library import Library

if TYPE_CHECKING:
    from infinirt_core.backends.rtc.portable import CudaCompiler


class Card(NamedTuple):
    """The device to compile for.

    `properties` is the library's record of it, as raw bytes. `capability` is (0, 0) if no driver tells it.
    """

    name: str
    properties: bytes
    capability: tuple[int, int]


class Rtc(NamedTuple):
    """A compiler with NVRTC's calls after `prefix`. `<prefix>Get<output>` gives the image.

    It is the first of the file patterns in `names` that ships with the runtime, or else is in the runtime.
    `flags` gives those for a card, or raises `UnsupportedError`.
    """

    prefix: str
    output: str
    names: Sequence[str] = ()
    flags: Callable[[Card], Sequence[str]] = lambda card: ()


def _hip_flags(card: Card) -> list[str]:
    # The properties' layout changes between releases, so the target is found by its spelling.
    targets = re.findall(rb"gfx[0-9a-f]{3,}(?::[a-z]+[+-])*", card.properties)
    if not targets:
        raise UnsupportedError(f"the library does not tell the architecture of {card.name}")
    return [f"--gpu-architecture={max(targets, key=len).decode()}", "-std=c++17"]


HIPRTC = Rtc("hiprtc", "Code", ["libhiprtc.so*"], _hip_flags)


def find_compiler(described: Rtc | None, runtime: Library, card: Card) -> CudaCompiler:
    """Load a card's compiler, or raise `UnsupportedError` with the reason."""
    if described is None:
        raise UnsupportedError("no run-time compiler is known for it")
    from infinirt_core.backends.rtc.hiprtc import HipCompiler
    from infinirt_core.backends.rtc.portable import CudaCompiler

    paths = [path for name in described.names for path in runtime.companions(name)]
    if not paths and not runtime.address(f"{described.prefix}CreateProgram"):
        raise UnsupportedError(f"{described.prefix} was not found in or near {runtime.file}")
    kind = HipCompiler if described.prefix == HIPRTC.prefix else CudaCompiler
    flags = tuple(described.flags(card))
    compiler = kind([*paths, runtime.file][0], described.prefix, (described.output,), flags, device=card.name)
    compiler.check()
    return compiler
