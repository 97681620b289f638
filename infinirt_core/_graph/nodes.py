"""A graph's nodes as the program sees them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import pluggy

from infinirt_core._engine.work import READ, WRITE, Work

# The package's private modules, and what they call the user's code through.
OWN_CODE = (
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "_"),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "libraries", ""),
    os.path.dirname(pluggy.__file__) + os.sep,
    contextlib.__file__,
)


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def calling_line() -> Source:
    frame: FrameType = sys._getframe()
    while frame.f_code.co_filename.startswith(OWN_CODE) and frame.f_back is not None:
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def source_of(work: Work) -> Source | None:
    return Source(work.file, work.line) if work.file else None


def describe(index: int, work: Work) -> str:
    return f"node {index} ({work.label}{f', {source_of(work)}' if work.file else ''})"


def first_user(works: Sequence[Work], owner: object) -> str:
    """The words "node 3 (...) of ", or none if only other libraries' work uses it."""
    users = (index for index, work in enumerate(works) if any(each.owner is owner for each in work.accesses))
    return next((f"{describe(index, works[index])} of " for index in users), "")


class Node:
    """One captured call. `after` holds the indices of the nodes that it followed in the capture."""

    __slots__ = ("_work", "after", "index")

    def __init__(self, index: int, work: Work, after: tuple[int, ...]) -> None:
        self.index = index
        self.after = after
        self._work = work

    @property
    def kind(self) -> str:
        """`"kernel"`, `"copy"`, `"fill"`, `"host"`, `"foreign"`, `"conditional"` or `"eager"`."""
        return self._work.kind

    @property
    def label(self) -> str:
        return self._work.label

    @property
    def source(self) -> Source | None:
        """The line that queued it. Another library's node may have none."""
        return source_of(self._work)

    @property
    def opaque(self) -> str:
        """Why its reach is unknown. Empty if `reads` and `writes` are all that it touches."""
        return self._work.opaque

    @property
    def reads(self) -> list[range]:
        """The ranges of addresses that it declares it reads."""
        return self._ranges(READ)

    @property
    def writes(self) -> list[range]:
        """The ranges of addresses that it declares it writes."""
        return self._ranges(WRITE)

    def _ranges(self, mode: int) -> list[range]:
        accesses = self._work.accesses
        return [range(each.low, each.high) for each in accesses if each.is_in_memory and each.mode & mode]

    def __repr__(self) -> str:
        return describe(self.index, self._work)
