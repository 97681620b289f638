"""Lets wrapper plugins, such as the checker and the tracer, see work as it is queued.

Work goes through pluggy only while one is registered. Work that is being captured is not shown.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pluggy

from infinirt_core._engine.driver import Driver
from infinirt_core._engine.queue import Queue, set_observers
from infinirt_core._engine.work import Work
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.segments import Replay
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.region import Region
from infinirt_core.plugin.hookspecs import PROJECT, hookimpl

_hookspec = pluggy.HookspecMarker(PROJECT)


class ObserverHooks:
    @_hookspec(firstresult=True)
    def submit(self, queue: Queue, work: Work) -> bool:
        """Queue work. An observer that returns True has done so itself."""

    @_hookspec(firstresult=True)
    def replay(self, replay: Replay) -> bool:
        """Queue a replay. An observer that returns True has done so itself."""

    @_hookspec
    def replayed_unseen(self, recording: Recording) -> None:
        """An observer has run a replay itself, and the others may have seen none of its work."""

    @_hookspec
    def event_recorded(self, queue: Queue, event: object) -> None:
        """`event` is an `Event`, or a lock that orders replays."""

    @_hookspec
    def event_followed(self, queue: Queue, event: object) -> None:
        """A stream waits for an event, or (None) for all work queued so far."""

    @_hookspec
    def host_waited(self, driver: Driver, point: object) -> None:
        """The program has learnt that a stream's work is done, an event reached, or (None) all done."""

    @_hookspec
    def allocated(self, allocation: Allocation) -> None: ...

    @_hookspec
    def host_accessed(self, region: Region, writes: bool) -> None:
        """The host reads or writes memory at once, outside any stream."""


class _Plain:
    """The innermost observer, which just queues the work."""

    @hookimpl(trylast=True)
    def submit(self, queue: Queue, work: Work) -> bool:
        queue.run(work)
        return True

    @hookimpl(trylast=True)
    def replay(self, replay: Replay) -> bool:
        replay.launch()
        return True


_manager = pluggy.PluginManager(PROJECT)
_manager.add_hookspecs(ObserverHooks)
_manager.register(_Plain())
_changing = threading.Lock()


def start_observing(observer: object) -> None:
    with _changing:
        _manager.register(observer)
        set_observers(_manager.hook)


@contextmanager
def observing(observer: object) -> Iterator[None]:
    start_observing(observer)
    try:
        yield
    finally:
        with _changing:
            _manager.unregister(observer)
            if len(_manager.get_plugins()) == 1:
                set_observers(None)
