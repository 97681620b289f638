"""Checking mode, traces and labels."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

from infinirt_core._api.selection import opened_devices
from infinirt_core._engine.captures import active_captures
from infinirt_core._engine.checks import wrong_type

_is_checking = False


def check_from_now_on() -> None:
    from infinirt_core._debug.checker import Checker
    from infinirt_core._debug.hooks import start_observing

    global _is_checking
    _is_checking = True
    start_observing(Checker())


@contextmanager
def checking() -> Iterator[None]:
    """Raise `CheckError` for races, reads of unwritten memory, and kernels that break their declarations.

    The block covers every thread, and waits for the devices at its start and its end.
    """
    from infinirt_core._debug.checker import Checker
    from infinirt_core._debug.hooks import observing

    global _is_checking
    if _is_checking:
        yield
        return
    _await_devices()
    _is_checking = True
    try:
        with observing(Checker()):
            yield
            _await_devices()
    finally:
        _is_checking = False


@contextmanager
def trace(path: str | os.PathLike[str], *, nodes: bool = True) -> Iterator[None]:
    """Write a timeline of the block's work to `path`, for Perfetto. It waits for that work at the end.

    With `nodes`, replays run as captured, and each node has a span. Without, they run as they otherwise do,
    and each is one span. A path that cannot be written raises `ArgumentError` at the start.
    """
    from infinirt_core._debug.hooks import observing
    from infinirt_core._debug.tracer import TraceWriter

    if not isinstance(path, (str, os.PathLike)):
        wrong_type(path, "path", "a str or a Path")
    with TraceWriter(path, nodes) as tracer, observing(tracer):
        yield


@contextmanager
def label(text: str) -> Iterator[None]:
    """Name the work that this thread queues in the block `text`, for a trace and the vendor's profiler.

    In a capture, the nodes that are added meanwhile keep the label, for messages, drawings and profiles too.
    """
    from infinirt_core._debug.tracer import labelled

    if not isinstance(text, str):
        wrong_type(text, "a label", "a str")
    one_of_each_backend = {each.type: each for each in opened_devices()}.values()
    drivers = [device._driver for device in one_of_each_backend if device.capabilities["ranges"]]
    for driver in drivers:
        driver.call("range_push", text)
    captures: list[Any] = [each for each in tuple(active_captures()) if each.is_on_this_thread()]
    outer = [capture.labels for capture in captures]
    try:
        for capture in captures:
            capture.set_labels((*capture.labels, text))
        with labelled(text):
            yield
    finally:
        for capture, labels in zip(captures, outer, strict=True):
            capture.set_labels(labels)
        for driver in drivers:
            driver.hooks["range_pop"]()


def _await_devices() -> None:
    for device in opened_devices():
        if device._driver.lost is None:
            device._context.drain_all(inf)
