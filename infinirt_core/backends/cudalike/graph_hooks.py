"""The hooks that build graphs node by node, which the passes need."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from infinirt_core.backends.cudalike.build import GraphCalls
from infinirt_core.backends.cudalike.device import RuntimeDevice
from infinirt_core.backends.cudalike.hooks import RuntimeHooks
from infinirt_core.backends.cudalike.library import NodeLayouts, OpenRuntime
from infinirt_core.backends.cudalike.module import RuntimeModule
from infinirt_core.backends.rtc.portable import copy_rows_source
from infinirt_core.plugin import Capability, Step, hookimpl, unsupported
from infinirt_core.plugin.errors import CompileError, DeviceError, DeviceLostError, Error, UnsupportedError


class RuntimeGraphHooks(RuntimeHooks):
    def __init__(self, backend: str, api: OpenRuntime, layouts: NodeLayouts) -> None:
        super().__init__(backend, api)
        self._graph_calls = GraphCalls(api, self._modules, layouts)
        self._copiers: dict[RuntimeDevice, RuntimeModule] = {}
        self._lock = threading.Lock()

    @hookimpl
    def capabilities(self, device: RuntimeDevice) -> Mapping[str, Capability]:
        claims = dict(super().capabilities(device))
        if not claims["compile"]:
            claims["fused_copies"] = unsupported(f"its kernel must be compiled: {claims['compile'].reason}")
        return claims

    @hookimpl
    def graph_build(self, steps: Sequence[Step]) -> int:
        calls = self._graph_calls
        graph = calls.create()
        try:
            calls.add_edges(graph, calls.add_nodes(graph, steps, partial(calls.add_other, graph)), {})
        except BaseException as error:
            self._api.status("GraphDestroy", graph)
            if isinstance(error, DeviceError) and not isinstance(error, DeviceLostError):
                # The core emulates a graph that is unsupported.
                raise UnsupportedError(str(error), code=error.code) from error
            raise
        return graph

    @hookimpl
    def batch_kernel(self, device: RuntimeDevice) -> int:
        with self._lock:
            if device not in self._copiers:
                try:
                    self._copiers[device] = RuntimeModule(device, device.compiler.image(copy_rows_source()))
                except CompileError as error:
                    raise UnsupportedError(f"the kernel of fused copies did not compile: {error}") from error
        return self._copiers[device].kernel("copy_rows").handle

    @hookimpl
    def preload(self, device: RuntimeDevice) -> None:
        with suppress(Error):  # A graph that needs the kernel will say so.
            self.batch_kernel(device)
