"""Each hook in turn fails at its nth call: the error surfaces, and no handle leaks or is freed twice."""

import ctypes
import gc
from collections import Counter
from functools import partial

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from infinirt_core.plugin.discovery import load_plugin

MAKERS = {
    "mem_free": ["mem_alloc"],
    "host_free": ["host_alloc"],
    "stream_destroy": ["stream_create"],
    "event_destroy": ["event_create"],
    "module_unload": ["module_compile"],
    "graph_destroy": ["graph_build", "capture_end"],
    "graph_exec_destroy": ["graph_instantiate"],
}
FREED_BY = {maker: destroyer for destroyer, makers in MAKERS.items() for maker in makers}


class Injector:
    """A second device on the same hardware, all of whose hooks pass through here."""

    def __init__(self, device):
        self.calls, self.live, self.plan, self.has_failed, self.double_frees = (
            Counter(),
            set(),
            None,
            False,
            [],
        )
        plugin = load_plugin(device.type)
        self.device = rt.Device(plugin, device.index)
        driver = self.device._driver
        driver.hooks.update(python_bodies(driver))
        driver.bind(rt.plugin.NativeCalls(activation=driver.calls.activation))
        for name, hook in list(driver.hooks.items()):
            driver.hooks[name] = partial(self.call, name, hook)

    def call(self, name, hook, *arguments):
        self.calls[name] += 1
        fails = self.plan == (name, self.calls[name])
        self.has_failed |= fails
        # These two kinds must do their job even when they report a failure.
        if fails and name not in MAKERS and name != "capture_end":
            raise rt.DeviceError("injected")
        if name in MAKERS:
            if (name, arguments[0]) not in self.live:
                self.double_frees.append(name)
                return None
            self.live.remove((name, arguments[0]))
        result = hook(*arguments)
        if name in FREED_BY:
            self.live.add((FREED_BY[name], getattr(result, "handle", result)))
        if fails:
            if name == "capture_end":
                self.device._driver.hooks["graph_destroy"](result)
            raise rt.DeviceError("injected")
        return result

    def settle(self):
        """What is still alive once all that can go has gone."""
        gc.collect(1)
        for _ in range(3):
            self.device.trim()
        return set(self.live)


def python_bodies(driver):
    """The hooks that the plugin gave as C functions, as a twin driver's methods."""
    twin = type(driver)(driver.name, dict(driver.hooks), driver.calls)
    ops = rt.plugin

    def launch(kernel, grid, block, shared, params, stream):
        # The slots lie in a row, and a kernel reads only as many as it has.
        first = ctypes.c_uint64.from_address(params).value
        twin.issue(ops.KernelOp(kernel, grid, block, shared, ctypes.string_at(first, 8 * 64)), stream)

    return {
        "launch": launch,
        "copy": lambda dst, src, nbytes, kind, stream: twin.issue(ops.CopyOp(dst, src, nbytes, kind), stream),
        "fill": lambda dst, byte, nbytes, stream: twin.issue(ops.FillOp(dst, byte, nbytes), stream),
        "host_call": lambda function, argument, stream: twin.issue(ops.HostOp(function, argument), stream),
        "event_record": twin.record,
        "event_query": twin.event_done,
        "stream_wait_event": twin.wait_event,
        "stream_query": twin.stream_done,
        "graph_launch": twin.graph_launch,
        "capture_begin": twin.begin_capture,
        "capture_end": twin.end_capture,
        "graph_instantiate": twin.instantiate,
        **{hook: partial(twin.destroy, hook) for hook in ("graph_destroy", "graph_exec_destroy")},
        "mem_info": twin.mem_info,
        "event_elapsed": twin.elapsed,
        **({"device_synchronize": twin.synchronize} if driver.calls.device_synchronize else {}),
    }


def program(device):
    stream, side = device.stream(), device.stream()
    axpy = device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
    x, y, pinned = device.asarray(np.ones(8, "float32")), device.zeros((2, 8)), device.alloc_host(64)
    start = stream.record(device.event(timing=True))
    with stream.capture() as graph:
        side.wait(stream.record())
        side.launch(axpy, 1, 8, x, y[0], 1.0, 8)
        stream.launch(axpy, 1, 8, x, y[1], rt.Param("a"), 8)
        stream.wait(side.record())
        stream.copy(pinned, y)
    graph.launch(stream, a=2)
    stream.call(int)
    stream.fill(x, 0)
    stream.copy(y[0], x)
    stream.launch(axpy, 1, 8, x, y[0], 1.0, 8)
    start.elapsed_time(stream.record(device.event(timing=True)))
    return pinned.view("float32")[::8].numpy().tolist()


def test_a_failure_of_any_hook_surfaces_and_leaks_nothing(device):
    injector = Injector(device)
    assert program(injector.device) == [1, 2]
    baseline, tried = injector.settle(), set()
    injector.calls.clear()
    program(injector.device)
    injector.settle()
    for name, count in list(injector.calls.items()):
        for nth in range(1, min(count, 8) + 1):
            injector.calls.clear()
            injector.plan, injector.has_failed, surfaced = (name, nth), False, False
            try:
                assert program(injector.device) == [1, 2]
                injector.settle()
            except rt.Error as error:
                surfaced = "injected" in str(error)
            injector.plan = None
            assert surfaced == injector.has_failed, (name, nth)
            gc.collect()
            assert injector.settle() == baseline, (name, nth)
            assert not injector.double_frees
            tried.add(name)
    assert {*MAKERS, "launch", "copy", "graph_launch", "event_record", "host_call", "graph_patches"} <= tried
