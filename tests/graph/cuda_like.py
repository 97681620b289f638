"""The CPU with graphs like CUDA's, so that the core's side of those runs without a GPU.

It captures the fills and events that reach its streams, takes events as steps, and runs a graph's steps in the
strangest order that they allow.
"""

import dataclasses
from functools import cache

import infinirt_core as rt
from infinirt_core.plugin import EventOp, FillOp, Step, unsupported
from infinirt_core.plugin.discovery import load_plugin
from tests.graph.programs import latest_first

NAME = "cuda-like"


class Graphs:
    """Its methods are hooks. A native node is a step's `id`."""

    def __init__(self):
        self._cpu = rt.device("cpu")._driver
        self._captured, self._executables = [], []
        # For each stream in the capture, and each event that was recorded there, the steps that come next after.
        self._tails, self._events = {}, {}

    def capture_begin(self, device, stream):
        self._captured, self._tails, self._events = [], {stream: []}, {}

    def capture_end(self, device, stream):
        self._tails = {}
        device.graphs[number := next(device.graph_numbers)] = self._captured, {}
        return number

    def capture_tails(self, device, stream):
        return list(map(id, self._tails[stream]))

    def capture_tail(self, device, stream):
        return id(self._tails[stream][0]) if len(self._tails[stream]) == 1 else 0

    def fill(self, device, dst, byte, nbytes, stream):
        if stream not in self._tails:
            return self._cpu.issue(FillOp(dst, byte, nbytes), stream)
        self._captured.append(Step(FillOp(dst, byte, nbytes), self._tails[stream], [len(self._captured)]))
        self._tails[stream] = self._captured[-1:]

    def event_record(self, device, event, stream):
        self._events[event] = self._tails.get(stream)
        return stream in self._tails or self._cpu.record(event, stream)

    def stream_wait_event(self, device, stream, event):
        if self._events.get(event) is None:
            return self._cpu.wait_event(stream, event)
        assert self._tails, "the event was last recorded in a capture"
        self._tails[stream] = list(dict.fromkeys(self._tails.get(stream, []) + self._events[event]))

    def graph_read(self, device, graph):
        return {id(step): step for step in device.graphs[graph][0]}

    def graph_instantiate(self, device, graph):
        self._executables.append(device.graphs[graph][0])
        return len(self._executables)

    def graph_launch(self, device, executable, stream):
        for step in latest_first(self._executables[executable - 1]):
            if isinstance(step.op, EventOp):
                self._cpu.record(step.op.event, stream)
            else:
                self._cpu.issue(step.op, stream)

    def graph_exec_destroy(self, device, executable):
        pass


@cache
def cuda_like_device(lacking=()):
    plugin, graphs = load_plugin("cpu"), Graphs()
    own = {name: getattr(graphs, name) for name in vars(Graphs) if not name.startswith("_")}
    in_python = dict.fromkeys(("graph_launch", "fill", "event_record", "stream_wait_event"), 0)
    calls = dataclasses.replace(plugin.hooks["native_calls"](None), **in_python)
    claims = dict.fromkeys(("graph_events", "foreign_capture"), rt.Capability())
    claims["host_access"] = unsupported("other libraries queue work only on a device with its own memory")
    hooks = plugin.hooks | own | {"native_calls": lambda device: calls}
    hooks["capabilities"] = lambda device: plugin.hooks["capabilities"](device) | claims
    hooks = {name: hook for name, hook in hooks.items() if name not in ("graph_patches", *lacking)}
    return rt.Device(dataclasses.replace(plugin, name=NAME, hooks=hooks), 0)
