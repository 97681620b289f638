"""What a capture leaves: nodes, each with its reads and writes."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

import pluggy

from infinirt_core.device.allocator import Block
from infinirt_core.device.graph_param import FIRST_PLACEHOLDER
from infinirt_core.device.work import READ, WRITE, Work

if TYPE_CHECKING:
    from infinirt_core.device.driver import Driver
    from infinirt_core.device.memory import Memory
    from infinirt_core.device.resource import Handle, Owner
    from infinirt_core.device.stream import Stream
    from infinirt_core.graph.program import Turnstile

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OWN_CODE = tuple(_PACKAGE + part + os.sep for part in ("device", "graph", "observers"))
_OWN_CODE += (os.path.dirname(pluggy.__file__) + os.sep, contextlib.__file__)


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def calling_line() -> Source:
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_OWN_CODE) and frame.f_back is not None:
        frame = frame.f_back
    return tuple.__new__(Source, (frame.f_code.co_filename, frame.f_lineno))


@dataclass(slots=True, eq=False)
class Node:
    """One captured call. `after` holds the indices of the nodes that it followed in the capture."""

    index: int
    work: Work
    after: tuple[int, ...]
    source: Source | None

    @property
    def kind(self) -> str:
        """`"kernel"`, `"copy"`, `"fill"`, `"host"`, `"foreign"`, `"conditional"` or `"eager"`."""
        return self.work.op.kind

    @property
    def label(self) -> str:
        return self.work.label

    @property
    def opaque(self) -> str:
        """Why its reach is unknown. Empty if `reads` and `writes` are all that it touches."""
        return self.work.opaque

    @property
    def reads(self) -> list[range]:
        """The ranges of addresses that it declares it reads."""
        return self._ranges(READ)

    @property
    def writes(self) -> list[range]:
        return self._ranges(WRITE)

    def _ranges(self, mode: int) -> list[range]:
        touches = self.work.touches
        return [
            range(touch.low, touch.high)
            for touch in touches
            if touch.mode & mode and 0 <= touch.low < FIRST_PLACEHOLDER
        ]

    def __repr__(self) -> str:
        return f"node {self.index} ({self.label}{f', {self.source}' if self.source else ''})"


@dataclass(eq=False)
class Recording:
    """A finished capture. `owners` are the things that must still be open when it is launched.

    `native` is the backend's graph as captured, if it has one. `hidden` says why the nodes are not all
    of that graph, which can then only be replayed as it is. Unless `native_is_whole`, it has stand-ins or
    old addresses, and serves only for its foreign nodes. Replays pass the `turnstiles` one at a time.
    """

    driver: Driver
    name: str
    nodes: list[Node]
    owners: list[Owner] = field(default_factory=list)
    native: Handle | None = None
    hidden: str = ""
    lender: object = None
    native_is_whole: bool = True
    turnstiles: tuple[Turnstile, ...] = ()
    stream: Stream | None = None
    allocated: WeakSet[Memory] = field(default_factory=WeakSet)

    @cached_property
    def blocks(self) -> set[Block]:
        return {each for node in self.nodes for each in node.work.resources if isinstance(each, Block)}

    @property
    def has_foreign_work(self) -> bool:
        return bool(self.hidden) or any(node.kind == "foreign" for node in self.nodes)
