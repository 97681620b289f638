"""Decides whether a graphed call can be replayed with the Python functions that it has queued.

Such functions run only at replays, where nothing watches them and the call's own Python code does not run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from inspect import isbuiltin, ismethod, ismodule
from typing import Any

from infinirt_core._api.stream import Stream
from infinirt_core._engine.param import Param
from infinirt_core._graph.control import EagerWork
from infinirt_core._graph.footprint import Footprint
from infinirt_core._graph.nodes import source_of
from infinirt_core._graphed.state.kinds import is_constant, is_own_module

_MARK_IT = "mark it with `rt.eager` and call it directly"


def obstacle_in(work: Any, is_state: Callable[[object], bool], host_inputs: Sequence[Any]) -> str:
    """Why a node that calls Python could make a replay differ from the plain call, or "".

    `host_inputs` are the static inputs of the arguments whose memory a host function can use.
    """
    what = f"{source_of(work)}: {work.label} is queued with"
    if not isinstance(work, EagerWork):
        function, args = work.function, work.args
    elif work.method is Stream.call:  # The host function takes a `Param`.
        function, *args = work.args
    elif work.method is Stream.eager and not _is_own(work.args[0]):
        return f"{what} `stream.eager`, and may share state or arguments with the call; {_MARK_IT}"
    else:
        return ""

    if not is_state(function) and not all(is_state(each) or ismodule(each) for each in _parts_of(function)):
        return f"{what} `stream.call`, and is made in the call; define it outside"
    objects = [each for each in args if not (type(each) is Param or is_constant(each, 0))]
    if made := [each for each in objects if not is_state(each)]:
        return f"{what} `stream.call`, and takes a {type(made[0]).__name__} of the call's; {_MARK_IT}"
    # The graph works on a copy of each argument, and the program's state may lead to the original.
    if work.opaque:
        may_find_argument = bool(host_inputs) and (bool(objects) or not isbuiltin(function))
    else:
        footprint = Footprint(list(work.accesses))
        may_find_argument = footprint.conflicts(list(host_inputs), [True] * len(host_inputs))
    if may_find_argument:
        return f"{what} `stream.call`, and may use an argument; declare that it uses none, or {_MARK_IT}"
    return ""


def _is_own(segment: Any) -> bool:
    function = segment.func if type(segment) is partial else segment
    return bool(is_own_module(getattr(function, "__module__", None)))


def _parts_of(function: Any) -> tuple[object, ...]:
    """Return the parts of a bound method, which is new at each lookup and so is judged by those."""
    if ismethod(function):
        return function.__func__, function.__self__
    return (function.__self__,) if isbuiltin(function) else (function,)
