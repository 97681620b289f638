"""Device-wide housekeeping: waiting for all streams, and destroying what nothing uses any more."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from infinirt_core.device.driver import Driver
from infinirt_core.device.queue import Queue, active_captures, current_observers

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython


def await_all(driver: Driver, deadline: cython.double) -> None:
    queue: Queue
    fences: list[Any] = []
    for queue in tuple(driver.queues):
        if not queue.settle(not fences):
            fences.append((queue, queue.fence()))
    for queue, fence in fences:
        queue.await_fence(fence, deadline)


def drain_all(driver: Driver, deadline: cython.double) -> None:
    """Wait for the work queued so far on every stream, and raise any failure of it."""
    driver.usable()
    await_all(driver, deadline)
    if driver.downloads:
        driver.device._transfers.forget_finished_downloads()
    if observers := current_observers():
        observers.host_waited(driver=driver, point=None)
    driver.raise_failure()
    if driver.graveyard or driver.orphans or driver.burials:
        collect(driver)


def collect(driver: Driver) -> bool:
    """Let go of what finished work held, without waiting. Say whether the device is quiet.

    Only then may memory be freed or a module unloaded: drivers wait for the whole device to do either.
    """
    busy = [queue for queue in tuple(driver.queues) if not queue.poll()]
    quiet = not busy and not active_captures()
    destroy_unused(driver)
    if quiet:
        for hook, value in _take_all(driver.burials):
            if hook:
                driver.call(hook, value)
    return quiet


def destroy_unused(driver: Driver) -> None:
    """Destroy the streams, events and graphs that were dropped and whose work is done."""
    if not (driver.orphans or driver.graveyard):
        return
    queue: Queue
    for queue in _take_all(driver.orphans):
        if queue.recorder is None and queue.poll():
            driver.queues.remove(queue)
        else:
            driver.orphans.append(queue)
        queue = None  # type: ignore[assignment]
    for hook, handle in _take_all(driver.graveyard):
        driver.call(hook, handle)


def destroy_spares(driver: Driver) -> None:
    for hook, spares in (("stream_destroy", driver.spare_streams), ("event_destroy", driver.spare_events)):
        for handle in _take_all(spares):
            driver.call(hook, handle)


def await_any(driver: Driver) -> bool:
    """Wait for each stream's oldest work, and say whether there was any."""
    return sum(queue.await_oldest() for queue in tuple(driver.queues)) > 0


def _take_all(items: list[Any]) -> Iterator[Any]:
    """Pop what a list holds now, oldest first. Other threads and destructors may be using it too."""
    for _ in range(len(items)):
        if items:
            yield items.pop(0)
