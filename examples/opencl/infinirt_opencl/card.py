"""What the hooks share: an open device, its handles, and the translation of errors."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import pyopencl as cl

from infinirt_core.plugin import hookimpl
from infinirt_core.plugin.errors import DeviceError, OutOfMemoryError

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def hook(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Mark a hook, and turn its OpenCL errors into infinirt's."""

    @functools.wraps(function)
    def translated(*args: Arguments.args, **named: Arguments.kwargs) -> Value:
        try:
            return function(*args, **named)
        except cl.Error as error:
            kind = OutOfMemoryError if isinstance(error, cl.MemoryError) else DeviceError
            raise kind(str(error), code=error.code, text=error.routine) from error

    return hookimpl(translated)


def span(address: int, nbytes: int) -> cl.SVM:
    """Shared virtual memory at an address, as pyopencl takes it."""
    return cl.SVM((ctypes.c_char * nbytes).from_address(address))


class Handles(dict[int, Value], Generic[Value]):
    """Objects, by the ints that the core knows them as."""

    _numbers = itertools.count(1)

    def add(self, value: Value) -> int:
        self[handle := next(self._numbers)] = value
        return handle


class Queue:
    """An in-order command queue. OpenCL cannot ask whether one is idle, so it keeps its last event."""

    def __init__(self, context: cl.Context) -> None:
        self.cl = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.last: cl.Event | None = None

    def submit(self, event: cl.Event) -> None:
        """Send the command that was just queued to the device."""
        self.last = event
        self.cl.flush()

    def wait_for(self, event: cl.Event | None) -> None:
        if event is not None:
            self.submit(cl.enqueue_barrier(self.cl, wait_for=[event]))


class Card:
    """What the hooks get as `device`."""

    def __init__(self, device: cl.Device) -> None:
        self.cl = device
        self.blocks: dict[int, cl.SVMAllocation] = {}
        self.pinned: dict[int, cl.SVMAllocation] = {}
        self.queues: Handles[Queue] = Handles()
        self.events: Handles[cl.Event | None] = Handles()
        self.kernels: Handles[Any] = Handles()
        self.graphs: Handles[Any] = Handles()

    @functools.cached_property
    def context(self) -> cl.Context:
        """Made on first use, so that probing opens no device."""
        return cl.Context([self.cl])
