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
from typing import Any, NamedTuple

from infinirt_core._graph.nodes import Source, calling_line, printable
from infinirt_core._graphed.arguments.call import Call, Role
from infinirt_core._graphed.state.guards import ABSENT, GuardFailure
from infinirt_core._graphed.state.kinds import Kind, is_pythons, kind_of
from infinirt_core.plugin.distributions import LIBRARIES, claims

_MOST_REASONS = 64
_LOCATED = re.compile(r".+:\d+: ")
# A function keeps running eagerly once so many calls have had one obstacle, or one thing that differs.
_OBSTACLES, _DIFFERENCES = 3, 8


class _Fact(NamedTuple):
    """One thing that chooses a call's graph: its `text`, what to do if it varies, and what the text omits."""

    text: str
    remedy: str
    detail: object = None


_Facts = dict[str, _Fact]


@dataclass
class Reason:
    """Why a call ran eagerly. Calls with one `cause` are counted together, under the latest `text`.

    The cause is lasting once its count reaches `warns_at`, unless that is zero. `state` tells apart calls
    with one key. `submodules_may_help` if the function's submodules, graphed alone, would not have this
    cause.
    """

    text: str
    cause: str
    warns_at: int = 0
    state: object = None
    submodules_may_help: bool = False

    def __str__(self) -> str:
        return self.text


def passing(text: str) -> Reason:
    """Return a reason that ends after a few more calls, and so never warns."""
    return Reason(text, text)


FIRST_CALL = passing("it is the first call")
WARM_UP = passing("it is a further warm-up, which checks what the first has shown")
SHORTER_CALL = passing("it is the shortest call so far in its bucket, and shows how the results are cut")
WAITING = passing(
    "its graph waits until calls like it have taken as long as a capture; `prepare` does not wait"
)
OTHER_ANSWER = passing("a test of an argument has an answer that no graph is for yet")
TIMED = passing("it is timed against the replay")
_SIZE_FACTS = "the shape", "the layout"


def programs_line(error: BaseException | None = None) -> Source:
    """Return the innermost line outside the known libraries, in an error's traceback or on the stack."""
    libraries = "infinirt_", *claims(LIBRARIES)
    raised = [] if error is None else list(walk_tb(error.__traceback__))[::-1]
    for frame, line in chain(raised, walk_stack(sys._getframe())):
        if not (is_pythons(module := str(frame.f_globals.get("__name__"))) or module.startswith(libraries)):
            return Source(frame.f_code.co_filename, line)
    return calling_line()


def obstacle(reason: Reason | str) -> Reason:
    """Return a lasting reason. A text that names no line gets the line of the call."""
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


def varying(cause: str, text: str, state: object = None, submodules_may_help: bool = True) -> Reason:
    return Reason(text, cause, _DIFFERENCES, state, submodules_may_help)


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


def changed_state(failure: GuardFailure) -> Reason:
    path, now, before, has_values = failure
    if not has_values:
        remedy = "keep it as it is, and write to its tensors in place"
        return _difference(f"`{path}`", f"a {now.__name__}", f"a {before.__name__}", remedy)
    remedy = "keep it in a tensor on the device, or if it changes no result, name it in `frozen`"
    return _difference(f"`{path}`", _shown(now), _shown(before), remedy, _shown(now))


def unmet_condition(difference: str) -> Reason:
    text = f"{programs_line()}: {difference}"
    return varying(text, text, difference, False)


class CallHistory:
    """Remembers the arguments of the last miss and the last capture, to say what differs in a later call."""

    def __init__(self) -> None:
        self._last: _Facts | None = None
        self._last_bucket: object = None
        self._captured: _Facts | None = None

    def note_capture(self, call: Call) -> None:
        self._captured = _facts_of(call)

    def compare_with_captured(self, call: Call) -> Reason | None:
        """Say how a call differs from the last captured one, leaving out shapes if there are buckets."""
        if self._captured is None:
            return None
        return _first_difference(_facts_of(call), self._captured, _SIZE_FACTS if call.fit.bucket else ())

    def compare(self, call: Call, has_captured: bool) -> Reason:
        before, self._last = self._last, _facts_of(call)
        is_other_bucket, self._last_bucket = call.fit.bucket != self._last_bucket, call.fit.bucket
        if before is None:
            return FIRST_CALL
        if difference := _first_difference(self._last, before, _SIZE_FACTS if is_other_bucket else ()):
            return difference
        if is_other_bucket:
            return WAITING
        if not has_captured:
            return WARM_UP
        cause = f"{programs_line()}: its graph was dropped, with something that it used or to make room"
        return varying(cause, f"{cause}; keep its tensors, and write to them in place")


def _first_difference(new: _Facts, old: _Facts, passed_over: tuple[str, ...] = ()) -> Reason | None:
    for name in new | old:
        now, earlier = (each.get(name, _Fact("left out", "")) for each in (new, old))
        if (now.text, now.detail) != (earlier.text, earlier.detail) and not name.startswith(passed_over):
            remedy = now.remedy if name in new and name in old else "pass the same arguments each time"
            return _difference(name, now.text, earlier.text, remedy)
    return None


def _facts_of(call: Call) -> _Facts:
    places = {id(each): place for place, each in enumerate(call.arrays)}
    roots = set(map(id, call.leaves.roots))
    parts = {".".join(path): value for path, (value, _) in call.parts().items()}
    for name, role, value in zip(call.names, call.roles, call.args, strict=True):
        if role == Role.STATIC:
            parts[name] = value
    found: _Facts = {}
    for path, value in parts.items():
        name = f"the argument `{path}`"
        if (place := places.get(id(value))) is not None:
            view, kind = call.tensors[place], call.kinds[place] if call.kinds else None
            shape, misalignment = str(view.shape), view._offset % call.family.alignment
            found[f"the shape of `{path}`"] = _Fact(shape, "name its axes in `dims`, and give `buckets`")
            found[f"the type of `{path}`"] = _Fact(view.dtype.value, "convert it before the call")
            found[f"the layout of `{path}`"] = _Fact(str(view.strides), "pass a dense copy", misalignment)
            found[name] = _Fact("", "make it in the same grad mode each time", kind)
        elif type(value) in (int, float):
            remedy = "pass it as a tensor on the device" if call.family.library else "name it in `params`"
            found[name] = _Fact(_shown(value), remedy)
        else:
            found[name] = _Fact(
                _shown(value), "pass the same one each time", id(value) in roots and id(value)
            )
    found["the mode (of gradients, autocast or a setting)"] = _Fact(
        "", "call it in one mode", id(call.context)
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
        cause, text = (reason.cause, reason.text) if has_room else ("other reasons", "other reasons")
        self._causes[cause] = text, self._causes.get(cause, ("", 0))[1] + calls

    def is_lasting(self, reason: Reason) -> bool:
        """Whether one more call with this reason makes its cause a lasting one."""
        return 0 < reason.warns_at <= self._causes.get(reason.cause, ("", 0))[1] + 1

    def is_news(self, reason: Reason) -> bool:
        """Return True once for each cause that lasts."""
        is_news = self.is_lasting(reason) and reason.cause not in self._warned
        if is_news:
            self._warned.add(reason.cause)
        return is_news

    @contextmanager
    def timing(self) -> Iterator[None]:
        """A block whose time is added to `seconds`. Nested blocks count once."""
        before, start = self.seconds, perf_counter()
        try:
            yield
        finally:
            self.seconds = before + perf_counter() - start
