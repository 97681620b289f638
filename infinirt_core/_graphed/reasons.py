"""Says why a call found no graph, and counts the plain calls by their cause."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from time import perf_counter
from traceback import walk_stack, walk_tb
from typing import Any, TypeAlias

from infinirt_core._graph.nodes import Source, calling_line, printable
from infinirt_core._graphed.arguments.call import Call, Role
from infinirt_core._graphed.state.guards import ABSENT
from infinirt_core._graphed.state.kinds import Kind, is_pythons, kind_of
from infinirt_core.plugin.distributions import LIBRARIES, claims

_MOST_REASONS = 64
_LOCATED = re.compile(r".+:\d+: ")
# A function keeps running eagerly once so many calls have had one obstacle, or one thing that differs.
_OBSTACLES, _DIFFERENCES = 3, 8

_Outline: TypeAlias = dict[str, tuple[str, object, str]]
"""For each part of a call: its text, what else tells it apart, and the remedy if it varies."""


@dataclass
class Reason:
    """Calls with one `cause` are counted together, under the latest `text`. The count `warns_at` is lasting.

    `state` tells calls with one key apart. It `spares_submodules` if they would not meet the same.
    """

    text: str
    cause: str
    warns_at: int = 0
    state: object = None
    spares_submodules: bool = False

    def __str__(self) -> str:
        return self.text


def passing(text: str) -> Reason:
    """One that a few more calls put an end to."""
    return Reason(text, text)


FIRST_CALL = passing("it is the first call")
WARM_UP = passing("it is a further warm-up, which checks what the first has shown")
SHORTER_CALL = passing("it is the shortest call so far in its bucket, and shows how the results are cut")
WAITING = passing(
    "its graph waits until calls like it have taken as long as a capture; `prepare` does not wait"
)
OTHER_ANSWER = passing("a test of an argument has an answer that no graph is for yet")
TIMED = passing("it is timed against the replay")


def programs_line(error: BaseException | None = None) -> Source:
    """The innermost line outside the libraries that we know, of the stack or of an error's traceback."""
    libraries = "infinirt_", *claims(LIBRARIES)
    raised = [] if error is None else list(walk_tb(error.__traceback__))[::-1]
    for frame, line in chain(raised, walk_stack(sys._getframe())):
        if not (is_pythons(module := str(frame.f_globals.get("__name__"))) or module.startswith(libraries)):
            return Source(frame.f_code.co_filename, line)
    return calling_line()


def obstacle(reason: Reason | str) -> Reason:
    """A text that names no line gets the call's."""
    if isinstance(reason, Reason):
        return reason
    is_general = "largest bucket" in reason
    text = reason if is_general or _LOCATED.match(reason) else f"{programs_line()}: {reason}"
    return Reason(text, text, _OBSTACLES, None, not is_general)


def with_difference(text: str, difference: Reason | None) -> Reason:
    found = obstacle(text)
    if difference is not None:
        found.text += f": {_LOCATED.sub('', difference.text, 1)}"
    return found


def varying(cause: str, text: str, state: object = None, spares_submodules: bool = True) -> Reason:
    return Reason(text, cause, _DIFFERENCES, state, spares_submodules)


def _difference(what: str, now: str, before: str, remedy: str, state: object = None) -> Reason:
    cause = f"{programs_line()}: {printable(what)}"
    both = f"is {now}, and was {before}" if now != before else "has changed"
    return varying(cause, f"{cause} {both}; {remedy}", state, "`dims`" not in remedy)


def _shown(value: Any) -> str:
    if value is ABSENT:
        return "missing"
    if kind_of(value) == Kind.CONSTANT:
        return printable(f"{value!r:.60}")
    return f"a {type(value).__name__}" + (f" of {len(value)}" if type(value) in (list, tuple, dict) else "")


def changed_state(path: str, now: Any, before: Any, is_known: bool) -> Reason:
    """Unless the earlier value `is_known`, `now` and `before` are classes."""
    if not is_known:
        remedy = "keep it as it is, and write to its tensors in place"
        return _difference(f"`{path}`", f"a {now.__name__}", f"a {before.__name__}", remedy)
    remedy = "keep it in a tensor on the device, or if it changes no result, name it in `frozen`"
    return _difference(f"`{path}`", _shown(now), _shown(before), remedy, _shown(now))


def unmet_condition(difference: str) -> Reason:
    text = f"{programs_line()}: {difference}"
    return varying(text, text, difference, False)


class Outlines:
    """Keeps what chose the graph of the last call with a new key, to tell what differs in the next."""

    def __init__(self) -> None:
        self._last: _Outline | None = None
        self._captured: _Outline | None = None

    def note_capture(self, call: Call) -> None:
        self._captured = _outline(call)

    def compare_with_captured(self, call: Call) -> Reason | None:
        """Buckets' shapes differ anyway."""
        if self._captured is None:
            return None
        passed_over = ("the shape", "the layout") if call.fit.bucket else ()
        return _first_difference(_outline(call), self._captured, passed_over)

    def compare(self, call: Call, has_captured: bool) -> Reason:
        before, self._last = self._last, _outline(call)
        if before is None:
            return FIRST_CALL
        if difference := _first_difference(self._last, before):
            return difference
        if not has_captured:
            return WARM_UP
        cause = f"{programs_line()}: its graph was dropped, with something that it used or to make room"
        return varying(cause, f"{cause}; keep its tensors, and write to them in place")


def _first_difference(new: _Outline, old: _Outline, passed_over: tuple[str, ...] = ()) -> Reason | None:
    for name in new | old:
        now, earlier = (each.get(name, ("left out", None, "")) for each in (new, old))
        if now[:2] != earlier[:2] and not name.startswith(passed_over):
            remedy = now[2] if name in new and name in old else "pass the same arguments each time"
            return _difference(name, now[0], earlier[0], remedy)
    return None


def _outline(call: Call) -> _Outline:
    views = dict(
        zip(map(id, call.arrays), zip(call.tensors, call.kinds or call.tensors, strict=True), strict=True)
    )
    roots = set(map(id, call.leaves.roots))
    found: _Outline = {}
    parts = {".".join(path): value for path, (value, _) in call.parts().items()}
    parts |= {
        name: value
        for name, role, value in zip(call.names, call.roles, call.args, strict=True)
        if role == Role.STATIC
    }
    for path, value in parts.items():
        name = f"the argument `{path}`"
        if id(value) in views:
            view, kind = views[id(value)]
            found[f"the shape of `{path}`"] = (
                str(view.shape),
                None,
                "name its axes in `dims`, and give `buckets`",
            )
            found[f"the type of `{path}`"] = view.dtype.value, None, "convert it before the call"
            found[f"the layout of `{path}`"] = (
                f"{view.strides}",
                view._offset % call.family.alignment,
                "pass a dense copy",
            )
            found[name] = (
                "",
                None if kind is view else kind,
                "make it in the same grad mode each time",
            )
        elif type(value) in (int, float):
            remedy = "pass it as a tensor on the device" if call.family.library else "name it in `params`"
            found[name] = _shown(value), None, remedy
        else:
            found[name] = _shown(value), id(value) in roots and id(value), "pass the same one each time"
    found["the mode (of gradients, autocast or a setting)"] = (
        "",
        id(call.context),
        "call it in one mode",
    )
    return found


class Tally:
    def __init__(self) -> None:
        self.captures, self.seconds = 0, 0.0
        # The latest text and the count of each cause.
        self._causes: dict[str, tuple[str, int]] = {}
        self._warned: set[str] = set()

    @property
    def reasons(self) -> dict[str, int]:
        return dict(self._causes.values())

    def count(self, reason: Reason, calls: int = 1) -> None:
        has_room = reason.cause in self._causes or len(self._causes) < _MOST_REASONS
        cause, text = (reason.cause, reason.text) if has_room else ("other reasons",) * 2
        self._causes[cause] = text, self._causes.get(cause, ("", 0))[1] + calls

    def is_lasting(self, reason: Reason) -> bool:
        """Whether it has been counted often enough, were it counted once more."""
        return 0 < reason.warns_at <= self._causes.get(reason.cause, ("", 0))[1] + 1

    def is_news(self, reason: Reason) -> bool:
        """True once for each cause that lasts."""
        is_news = self.is_lasting(reason) and reason.cause not in self._warned
        if is_news:
            self._warned.add(reason.cause)
        return is_news

    @contextmanager
    def timing(self) -> Iterator[None]:
        """The time inside counts once, though these may nest."""
        before, start = self.seconds, perf_counter()
        try:
            yield
        finally:
            self.seconds = before + perf_counter() - start
