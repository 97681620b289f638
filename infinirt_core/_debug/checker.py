"""Checking mode's wrapper plugin."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from weakref import WeakKeyDictionary, WeakSet

from infinirt_core._debug.guards import GuardedLaunch
from infinirt_core._debug.inner import with_inner_checks
from infinirt_core._debug.pinned import PinnedReads
from infinirt_core._debug.races import Clock, RaceDetector, check_forks, join
from infinirt_core._debug.unwritten import Unwritten
from infinirt_core._engine.context import contexts
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import NO_PARAM, READ, WRITE, KernelWork, Work
from infinirt_core._graph.nodes import calling_line, source_of
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.segments import Replay
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.hookspecs import hookimpl

# Past this, a launch waits until the copies of earlier kernels' arguments have been compared.
_MOST_BYTES_UNCOMPARED = 256 << 20


class _DeviceState:
    """What is known of one device. `host` counts the work that the program has waited for."""

    def __init__(self) -> None:
        self.host: Clock = {}
        self.streams: dict[Queue, Clock] = {}
        self.accesses = RaceDetector()
        self.pinned = PinnedReads()
        self.launches: deque[GuardedLaunch] = deque()

    def clock(self, queue: Queue) -> Clock:
        return join(self.streams.setdefault(queue, {}), self.host)


class Checker:
    def __init__(self) -> None:
        self._devices: dict[Driver, _DeviceState] = {}
        # The clock at each event's latest record.
        self._marks: WeakKeyDictionary[object, Clock] = WeakKeyDictionary()
        self._forks_checked: WeakSet[Recording] = WeakSet()
        self._unwritten = Unwritten()
        self._lock = threading.RLock()
        self._own_work = threading.local()

    @hookimpl
    def submit(self, queue: Queue, work: Work) -> bool | None:
        if queue is contexts[queue.driver].transfer_queue or getattr(self._own_work, "is_under_way", False):
            return None
        who = f"{work.label} on {queue.name} at {source_of(work) or calling_line()}"
        # A kernel may reach its arguments' whole allocations, but to assume so would find false races.
        views = tuple(access for access in work.accesses if not access.is_reach)
        wider = [access.owner for access in work.accesses if access.is_reach]
        with self._state(queue.driver) as device:
            self._unwritten.lose_sight_of([access.owner for access in views] if work.opaque else wider)
            self._unwritten.access(views, who)
            device.accesses.add(queue, clock := device.clock(queue), views, who)
            device.pinned.submitted(queue, clock[queue], work, who)
        if not isinstance(work, KernelWork) or work.kernel is None:
            return None
        self._compare(queue.driver)
        transfers = Transfers(*work.kernel._allocators)
        with self._unobserved():
            if work.opaque or wider:
                queue.run(with_inner_checks(transfers, work))
            else:
                launch = GuardedLaunch(transfers, queue, work, who)
                with self._lock:
                    device.launches.append(launch)
        return True

    @hookimpl
    def replay(self, replay: Replay) -> bool:
        recording = replay.recording
        if recording not in self._forks_checked:
            check_forks(recording)
            self._forks_checked.add(recording)
        if recording.has_foreign_work:
            self.replayed_unseen(recording)
            replay.launch()
        else:
            replay.call_by_call()
        return True

    @hookimpl
    def replayed_unseen(self, recording: Recording) -> None:
        self._unwritten.lose_sight_of(recording.owners)

    @hookimpl
    def event_recorded(self, queue: Queue, event: object) -> None:
        with self._state(queue.driver) as device:
            self._marks[event] = dict(device.clock(queue))

    @hookimpl
    def event_followed(self, queue: Queue, event: object) -> None:
        with self._state(queue.driver) as device:
            for clock in self._clocks_at(device, event):
                join(device.clock(queue), clock)

    @hookimpl
    def host_waited(self, driver: Driver, point: object) -> None:
        self._compare(driver)
        with self._state(driver) as device:
            for clock in self._clocks_at(device, point):
                join(device.host, clock)
            if point is None:
                device.streams.clear()
            device.accesses.forget_until(device.host)
            device.pinned.host_knows(device.host)

    @hookimpl
    def allocated(self, allocation: Allocation) -> None:
        if not getattr(self._own_work, "is_under_way", False):
            with self._state(allocation.context.driver) as device:
                device.accesses.forget(allocation.address, allocation.address + allocation.nbytes)
                self._unwritten.allocated(allocation)

    @hookimpl
    def host_accessed(self, region: Region, writes: bool) -> None:
        access = region._access(WRITE if writes else READ, NO_PARAM)
        with self._lock:
            self._unwritten.access([access], f"the host, at {calling_line()},")

    def _clocks_at(self, device: _DeviceState, point: object) -> list[Clock]:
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
                    launch.queue.fail(finding, 0, False)

    @contextmanager
    def _state(self, driver: Driver) -> Iterator[_DeviceState]:
        with self._lock:
            yield self._devices.get(driver) or self._devices.setdefault(driver, _DeviceState())

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        self._own_work.is_under_way = True
        try:
            yield
        finally:
            self._own_work.is_under_way = False
