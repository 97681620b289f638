"""Times interchangeable launches on a program's real arguments, and leaves those as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from infinirt_core._api.stream import Stream

_Choice = TypeVar("_Choice")
_ROUNDS = 5


def fastest(
    stream: Stream, candidates: Mapping[_Choice, Callable[[Stream], None]], written: Iterable[Any]
) -> _Choice:
    """Wait for the stream, and return the fastest candidate. Each may write only the arrays in `written`."""
    device = stream.device
    saved = [(each, device.empty(each.shape, each.dtype)) for each in written]
    for target, copy in saved:
        stream.copy(copy, target)
    events = []
    for choice, queue in [*candidates.items()] * _ROUNDS:
        start = stream.record(device.event(timing=True))
        try:
            queue(stream)
            events.append((choice, start, stream.record(device.event(timing=True))))
        finally:
            for target, copy in saved:
                stream.copy(target, copy)
    stream.synchronize()
    by_time = {start.elapsed_time(end): choice for choice, start, end in reversed(events)}
    return by_time[min(by_time)]
