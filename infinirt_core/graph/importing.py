"""Faster replay of a graph that another library captured."""

from __future__ import annotations

from collections.abc import Iterable

from infinirt_core.device import selection
from infinirt_core.device.device import Device
from infinirt_core.graph.foreign import read_native_graph
from infinirt_core.graph.graph import Graph
from infinirt_core.graph.nodes import Recording, calling_line


def optimize(
    foreign_graph: object, *, device: Device | str | None = None, keep: Iterable[object] = ()
) -> Graph:
    """Return an optimised copy of a graph from PyTorch (`keep_graph=True`), CuPy or cuda.core.

    The copy keeps that graph alive, with the memory that it owns, and the objects in `keep`: name there
    the arrays that were made before the capture. Other libraries' kernels keep their order.
    """
    if isinstance(foreign_graph, Graph):
        return foreign_graph
    driver = selection.device(device, require="foreign_graphs")._driver
    native = driver.own("graph_destroy", driver.call("graph_import", foreign_graph))
    name = f"the graph imported at {calling_line()}"
    recording = Recording(driver, name, [], native=native, lender=(foreign_graph, tuple(keep)))
    read_native_graph(recording, {})
    graph = Graph()
    graph._finish(recording)
    graph._prepared()
    return graph
