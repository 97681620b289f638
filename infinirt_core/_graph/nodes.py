"""A graph's nodes as the program sees them."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType
from typing import NamedTuple

import pluggy

from infinirt_core._engine.work import READ, WRITE, Work
from infinirt_core._graph.recording import Recording
from infinirt_core.plugin.callbacks import call_back

# The package's private modules, and what they call the user's code through.
OWN_CODE = (
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "_"),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), "libraries", ""),
    call_back.__code__.co_filename,
    os.path.dirname(pluggy.__file__) + os.sep,
    contextlib.__file__,
)


class Source(NamedTuple):
    """A `line` of the user's code, and the path of its `file`."""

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


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def describe_work(index: int, work: Work, labels: tuple[str, ...] = ()) -> str:
    within = f"{' / '.join(labels)}: " if labels else ""
    return printable(f"node {index} ({within}{work.label}{f', {source_of(work)}' if work.file else ''})")


def describe(recording: Recording, index: int) -> str:
    return repr(Node(recording, index))


def first_user(recording: Recording, owner: object) -> str:
    """The words "node 3 (...) of ", or none if only other libraries' work uses it."""
    works = recording.works
    users = (index for index, work in enumerate(works) if any(each.owner is owner for each in work.accesses))
    return next((f"{describe(recording, index)} of " for index in users), "")


class Node:
    """One captured call, which is number `index` of its graph.

    `after` has the indices of the nodes that it followed in the capture. `labels` has the text of each
    `label` block that the capture had open around it, outermost first.
    """

    __slots__ = ("_work", "after", "index", "labels")

    def __init__(self, recording: Recording, index: int) -> None:
        self.index = index
        self.after: tuple[int, ...] = recording.after[index]
        self.labels: tuple[str, ...] = recording.labels[index] if recording.labels else ()
        self._work = recording.works[index]

    @property
    def kind(self) -> str:
        """The kind of call: kernel, copy, fill, host, event, foreign, conditional or eager."""
        return self._work.kind

    @property
    def label(self) -> str:
        """The name of its kernel, function or operation."""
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
        return describe_work(self.index, self._work, self.labels)
