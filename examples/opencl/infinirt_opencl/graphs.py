"""Graphs. A command buffer cannot hold a host function, so an executable is a row of both."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

import pyopencl as cl

from infinirt_core.plugin import HostOp, Op, Step

from .card import Card, hook
from .command_buffer import CommandBuffer
from .streams import host_call


class Executable:
    def __init__(self, device: Card, ops: Sequence[Op]) -> None:
        self.parts: list[Op | CommandBuffer] = []
        for is_host, group in itertools.groupby(ops, lambda op: isinstance(op, HostOp)):
            run = list(group)
            self.parts += run if is_host else [CommandBuffer(device, run)]
        self.last_replay: cl.Event | None = None
        self.lock = threading.Lock()


@hook
def graph_build(device: Card, steps: Sequence[Step]) -> int:
    """Steps come in dependency order, so running them in turn satisfies every `after`."""
    return device.graphs.add([step.op for step in steps])


@hook
def graph_instantiate(device: Card, graph: int) -> int:
    return device.graphs.add(Executable(device, device.graphs[graph]))


@hook
def graph_launch(device: Card, executable: int, stream: int) -> None:
    queue, found = device.queues[stream], device.graphs[executable]
    with found.lock:
        queue.wait_for(found.last_replay)  # It may be on another stream, and two must not overlap.
        for part in found.parts:
            if isinstance(part, HostOp):
                host_call(device, part.function, part.argument, stream)
            else:
                part.enqueue(queue)
        found.last_replay = queue.last


@hook
def graph_destroy(device: Card, graph: int) -> None:
    del device.graphs[graph]


@hook
def graph_exec_destroy(device: Card, executable: int) -> None:
    for part in device.graphs.pop(executable).parts:
        if isinstance(part, CommandBuffer):
            part.release()
