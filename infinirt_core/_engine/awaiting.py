"""Waiting in asyncio. One thread watches the events of every await, and queues nothing on any stream."""

from __future__ import annotations

import asyncio
import os
import threading
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from infinirt_core._engine.context import Context
from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue, current_observers, raise_failure_in
from infinirt_core.plugin.errors import Error

# The pause between polls grows with the wait, and adds at most this share to it.
_ADDED_SHARE = 1 / 16
_SHORTEST_PAUSE, _LONGEST_PAUSE = 20e-6, 2e-3
_IDLE_SECONDS = 0.1


class _Await(NamedTuple):
    point: int
    event: Handle


class _EventPoller:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._awaited: dict[Queue, dict[asyncio.Future[None], _Await]] = {}
        self._latest = 0.0
        self._is_running = False

    def add(self, queue: Queue, future: asyncio.Future[None], point: int, event: Handle) -> None:
        with self._changed:
            if not self._is_running:
                threading.Thread(target=self._watch, name="infinirt-await", daemon=True).start()
                self._is_running = True
            self._awaited.setdefault(queue, {})[future] = _Await(point, event)
            self._latest = monotonic()
            self._changed.notify()

    def remove(self, queue: Queue, future: asyncio.Future[None]) -> None:
        with self._changed:
            self._awaited.get(queue, {}).pop(future, None)
            if not self._awaited.get(queue, True):
                del self._awaited[queue]

    def _watch(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._awaited, _IDLE_SECONDS):
                    self._is_running = False
                    return
                awaited = {queue: dict(futures) for queue, futures in self._awaited.items()}
                latest = self._latest
            while awaited:
                self._wake_finished(*awaited.popitem())
            pause = min(max((monotonic() - latest) * _ADDED_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            with self._changed:
                if self._awaited and latest == self._latest:
                    self._changed.wait(pause)

    def _wake_finished(self, queue: Queue, futures: dict[asyncio.Future[None], _Await]) -> None:
        for future, (_, event) in sorted(futures.items(), key=lambda item: item[1].point):
            try:
                if queue.driver.lost is None and not queue.has_reached(event):
                    return
            except Error as error:
                queue.fail(error, 0, False)
            self.remove(queue, future)
            with suppress(RuntimeError):  # Its loop was closed.
                future.get_loop().call_soon_threadsafe(_finish, future)


def _finish(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


_poller = _EventPoller()
os.register_at_fork(after_in_child=_poller.__init__)  # type: ignore[misc]


def relayed(context: Context, event: Handle) -> Handle:
    """A new event that is reached with the latest record of `event`, whatever is recorded there later."""
    relay, copy = context.new_queue("a relay of an event", False, None), context.handles.event(False)
    try:
        relay.follow(event)
        relay.mark(copy)
    finally:
        context.closed_queues.append(relay)
    return copy


async def reached(
    queue: Queue | None, event: Handle, point: int, named: object, is_streams_own: bool
) -> None:
    """Wait for an event that marks `point` calls of the queue. Cancelling leaves the work running.

    `named` is what the observers know the event as.
    """
    if queue is None:
        return
    try:
        if not queue.has_reached(event):
            future = asyncio.get_running_loop().create_future()
            _poller.add(queue, future, point, event)
            try:
                await future
            finally:
                _poller.remove(queue, future)
        queue.driver.usable()
        queue.poll()
        if observers := current_observers():
            observers.host_waited(driver=queue.driver, point=named)
        raise_failure_in({queue: point})
    except Error as error:
        if is_streams_own and queue.failure is not None and queue.failure.includes(error):
            queue.failure = None
        raise
