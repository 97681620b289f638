"""Streams, events and host functions. One of our events is the latest marker that was recorded for it."""

from __future__ import annotations

import ctypes

import pyopencl as cl

from infinirt_core.plugin.errors import DeviceError, StateError

from .card import Card, Queue, hook

COMPLETE = cl.command_execution_status.COMPLETE


def is_reached(event: cl.Event | None) -> bool:
    status = COMPLETE if event is None else event.command_execution_status
    if status < 0:
        raise DeviceError("queued OpenCL work failed", code=status)
    return bool(status == COMPLETE)


@hook
def stream_create(device: Card) -> int:
    return device.queues.add(Queue(device.context))


@hook
def stream_destroy(device: Card, stream: int) -> None:
    del device.queues[stream]


@hook
def stream_query(device: Card, stream: int) -> bool:
    return is_reached(device.queues[stream].last)


@hook
def stream_wait_event(device: Card, stream: int, event: int) -> None:
    device.queues[stream].wait_for(device.events[event])


@hook
def event_create(device: Card) -> int:
    return device.events.add(None)


@hook
def event_destroy(device: Card, event: int) -> None:
    del device.events[event]


@hook
def event_record(device: Card, event: int, stream: int) -> None:
    queue = device.queues[stream]
    device.events[event] = marker = cl.enqueue_marker(queue.cl)
    queue.submit(marker)


@hook
def event_query(device: Card, event: int) -> bool:
    return is_reached(device.events[event])


@hook
def event_elapsed(device: Card, start: int, end: int) -> float:
    first, last = device.events[start], device.events[end]
    if first is None or last is None:
        raise StateError("an event that was never recorded has no time")
    return float(last.profile.end - first.profile.end) / 1e6


@hook
def host_call(device: Card, function: int, argument: int, stream: int) -> None:
    """An event's callback holds nothing back, so later work waits for an event that the callback sets."""
    queue, done = device.queues[stream], cl.UserEvent(device.context)

    def run(status: int) -> None:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
        done.set_status(COMPLETE)

    ready = cl.enqueue_marker(queue.cl)
    queue.wait_for(done)
    ready.set_callback(COMPLETE, run)
