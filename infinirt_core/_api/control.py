"""Conditionals, and the calls that a graph makes anew at each replay."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.param import Param, outside_a_capture
from infinirt_core._engine.queue import Queue
from infinirt_core._graph.control import ConditionalWork, EagerWork, run_while_set
from infinirt_core._memory.region import Region
from infinirt_core.plugin.callbacks import call_back
from infinirt_core.plugin.errors import ArgumentError

if TYPE_CHECKING:
    from infinirt_core._api.stream import Stream


def defer(queue: Queue, label: str, method: Callable[..., object], args: tuple[Any, ...]) -> None:
    """Make each replay call `method(stream, *args)`. Outside a capture, `args` has a stray `Param`."""
    if queue.recorder is None:
        raise outside_a_capture(next(each for each in args if isinstance(each, Param)))
    queue.submit(EagerWork(label, method, args))


def keep_params(queue: Queue, label: str, args: tuple[Any, ...]) -> None:
    """Let the graph still take values for the `Param`s of a launch that has an empty grid."""
    if params := tuple(each for each in args if isinstance(each, Param)):
        defer(queue, label, lambda *values: None, params)


def conditional(stream: Stream, flag: Region, body: Callable[[Stream], object], loops: bool) -> None:
    queue = stream._use()
    queue.admit("a conditional")
    if not isinstance(flag, Region):
        wrong_type(flag, "flag", "a TensorView")
    if not callable(body):
        wrong_type(body, "body", "callable")
    flag._admit(queue.driver, False)
    dtype = flag._dtype
    if dtype is None or not ("int" in dtype or dtype == "bool") or flag.nbytes != dtype.itemsize:
        raise ArgumentError(f"flag must be a tensor of one integer or bool, not {flag!r}")
    capture: Any = queue.recorder
    if capture is None:
        run_while_set(stream._transfers, queue, flag, loops, partial(call_back, body, stream))
        return
    inner = stream.device.stream(name="body")
    capture.is_in_a_body = True
    try:
        with inner.capture(capture.mode, foreign_work=capture.expects_foreign_work) as graph:
            call_back(body, inner)
    finally:
        capture.is_in_a_body = False
    recording = graph._use()
    capture.take_turn(queue, recording)
    queue.submit(
        ConditionalWork(flag, recording, loops, {name: Param(name) for name in recording.param_names})
    )
    capture.end_turn(queue, recording)
