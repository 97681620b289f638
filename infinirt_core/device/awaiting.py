"""Waiting in asyncio."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infinirt_core.device.event import Event

# A device that has failed runs no more host functions, so a long wait asks about that now and then.
_FAILURE_CHECK_SECONDS = 1


async def reached(event: Event) -> None:
    """A host function on a stream of its own wakes the loop. Cancelling leaves the work running."""
    if event.query():
        return
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop was closed.
            loop.call_soon_threadsafe(woken.set_result, None)

    with event.device.stream(name="asyncio") as watcher:
        watcher.wait(event)
        point = watcher.record()  # The caller may record `event` again meanwhile.
        watcher.call(wake)
    while not woken.done():
        await asyncio.wait([woken], timeout=_FAILURE_CHECK_SECONDS)
        if point.query():
            return
    point.synchronize()
