"""Checking mode's wrapper plugin."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from math import inf
from weakref import WeakKeyDictionary, WeakSet

from infinirt_core.device.driver import Driver
from infinirt_core.device.event import Event
from infinirt_core.device.memory import Memory, Region
from infinirt_core.device.queue import Queue
from infinirt_core.device.resource import Handle
from infinirt_core.device.work import READ, WRITE, EagerOp, Work
from infinirt_core.graph.nodes import Recording, calling_line
from infinirt_core.observers.guards import GuardedLaunch
from infinirt_core.observers.pinned import PinnedReads
from infinirt_core.observers.races import Accesses, Clock, check_forks, join
from infinirt_core.observers.unwritten import Unwritten
from infinirt_core.plugin.hookspecs import hookimpl

# Past this, a launch waits until the copies of earlier kernels' arguments have been compared.
_MOST_BYTES_UNCOMPARED = 256 << 20


class _Device:
    """What is known of one device. `host` counts the work that the program has waited for."""

    def __init__(self) -> None:
        self.host: Clock = {}
        self.streams: dict[Queue, Clock] = {}
        self.accesses = Accesses()
        self.pinned = PinnedReads()
        self.launches: deque[GuardedLaunch] = deque()

    def clock(self, queue: Queue) -> Clock:
        return join(self.streams.setdefault(queue, {}), self.host)


class Checker:
    def __init__(self) -> None:
        self._devices: dict[Driver, _Device] = {}
        # The clock at each event's latest record, and at the end of each graph's latest replay.
        self._marks: WeakKeyDictionary[Event | Recording, Clock] = WeakKeyDictionary()
        self._last_replays: WeakKeyDictionary[Recording, Handle] = WeakKeyDictionary()
        self._forks_checked: WeakSet[Recording] = WeakSet()
        self._unwritten = Unwritten()
        self._lock = threading.RLock()
        self._own_work = threading.local()

    @hookimpl(wrapper=True)
    def submit(self, queue: Queue, work: Work) -> Generator[None, bool, bool]:
        if queue is queue.driver.device._lane or getattr(self._own_work, "is_under_way", False):
            return (yield)
        who = f"{work.label} on {queue.name} at {work.source or calling_line()}"
        with self._state(queue.driver) as device:
            if work.opaque:
                self._unwritten.lose_sight_of(work.owners)
            self._unwritten.access(work.owners, work.touches, who)
            device.accesses.add(queue, clock := device.clock(queue), work.touches, who)
            device.pinned.submitted(queue, clock[queue], work, who)
        if work.kernel is None or work.opaque:
            return (yield)
        self._compare(queue.driver)
        with self._unobserved():
            launch = GuardedLaunch(queue, work, who)
            result = yield
            launch.copy_out(queue)
        device.launches.append(launch)
        return result

    @hookimpl
    def replay(
        self, queue: Queue, recording: Recording, launch: Callable[[], None], call_by_call: Callable[[], None]
    ) -> bool:
        if recording not in self._forks_checked:
            check_forks(recording.nodes)
            self._forks_checked.add(recording)
        with self._state(queue.driver) as device:
            join(device.clock(queue), self._marks.get(recording, {}))
        if recording.has_foreign_work:
            self._unwritten.lose_sight_of(recording.owners)
            launch()
        else:
            # Replays of one graph follow each other, even on two streams.
            if (last := self._last_replays.get(recording)) is not None:
                queue.follow(last)
            call_by_call()
            if (fence := queue.fence()) is not None:
                self._last_replays[recording] = fence
        with self._state(queue.driver) as device:
            self._marks[recording] = dict(device.clock(queue))
        return True

    @hookimpl
    def event_recorded(self, queue: Queue, event: Event) -> None:
        with self._state(queue.driver) as device:
            self._marks[event] = dict(device.clock(queue))

    @hookimpl
    def event_followed(self, queue: Queue, event: Event | None) -> None:
        with self._state(queue.driver) as device:
            for clock in self._clocks_at(device, event):
                join(device.clock(queue), clock)

    @hookimpl
    def host_waited(self, driver: Driver, point: Queue | Event | None) -> None:
        self._compare(driver)
        with self._state(driver) as device:
            for clock in self._clocks_at(device, point):
                join(device.host, clock)
            if point is None:
                device.streams.clear()
            device.accesses.forget_until(device.host)
            device.pinned.host_knows(device.host)

    @hookimpl
    def allocated(self, memory: Memory) -> None:
        if not getattr(self._own_work, "is_under_way", False):
            with self._state(memory.driver) as device:
                device.accesses.forget(memory.address, memory.address + memory.nbytes)
                self._unwritten.allocated(memory)

    @hookimpl
    def host_accessed(self, region: Region, writes: bool) -> None:
        work = Work(EagerOp(), "").touch(region, WRITE if writes else READ)
        with self._lock:
            self._unwritten.access(work.owners, work.touches, f"the host, at {calling_line()},")

    def _clocks_at(self, device: _Device, point: Queue | Event | None) -> list[Clock]:
        if point is None:
            return list(device.streams.values())
        return [device.clock(point) if isinstance(point, Queue) else self._marks.get(point, {})]

    def _compare(self, driver: Driver) -> None:
        """Look at the kernels that have finished. A fault is raised at the next wait."""
        with self._state(driver) as device:
            launches = list(device.launches)
            must_wait = sum(launch.nbytes for launch in launches) > _MOST_BYTES_UNCOMPARED
        if must_wait:
            launches[0].queue.await_fence(launches[0].fence, inf)
        with self._lock:
            for launch in [each for each in device.launches if each.is_done()]:
                device.launches.remove(launch)
                if finding := launch.finding():
                    driver.defer(finding)

    @contextmanager
    def _state(self, driver: Driver) -> Iterator[_Device]:
        with self._lock:
            yield self._devices.get(driver) or self._devices.setdefault(driver, _Device())

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        self._own_work.is_under_way = True
        try:
            yield
        finally:
            self._own_work.is_under_way = False
