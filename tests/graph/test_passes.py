import dataclasses
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import need
from infinirt_core.plugin import FillOp, GraphPass
from tests.graph.programs import KERNELS


def chains(device, stream, axpy, count, length):
    x, y = device.asarray(np.ones(64, "float32")), device.zeros((count, 64))
    with stream.capture() as graph:
        for _ in range(length):
            for row in y:
                stream.launch(axpy, 1, 64, x, row, 1.0, 64)
    return graph, y


def test_nodes_say_what_they_read_and_write(device, stream, axpy):
    x, y = device.zeros(4), device.zeros((4, 4))
    with stream.capture() as graph:
        stream.launch(axpy, 1, 4, x, rt.strided(y[:, 0]), 1.0, 1)
        stream.launch(axpy, 1, 4, x.ptr, y, 1.0, 1)
    first, second = graph.nodes
    assert (first.kind, first.label, first.opaque, first.source.file) == ("kernel", "axpy", "", __file__)
    assert first.reads == [range(x.ptr, x.ptr + 16), *first.writes]
    assert first.writes == [range(y.ptr, y.ptr + 52)]
    assert "raw address" in second.opaque


def test_independent_chains_are_found(device, stream, axpy):
    graph, _ = chains(device, stream, axpy, 4, 8)
    assert "the longest chain has 8 of the 32 nodes" in graph.explain()
    assert f"{graph.nodes[-4]} waits for {graph.nodes[-8]}: read after write" in graph.explain()
    assert "optimize=False" in graph.instantiate(optimize=False).explain()


def test_explain_names_the_node_that_blocks(device, stream):
    rows = device.zeros((2, 8), "uint8")
    with stream.capture() as graph:
        stream.fill(rows[0], 1)
        stream.call(print)
        stream.fill(rows[1], 1)
    assert f"{graph.nodes[1]} keeps its place: it is a host function" in graph.explain()
    assert "the longest chain has 3 of the 3 nodes" in graph.explain()


def test_edges_stay_in_proportion_to_nodes(cpu):
    stream, rows, sinks = cpu.stream(), cpu.zeros((500, 8), "uint8"), cpu.zeros((500, 4000), "uint8")
    with stream.capture() as graph:
        for _ in range(2):
            for row in rows:
                stream.fill(row, 1)
            for sink in sinks:
                stream.copy(sink, rows)
    assert sum(len(step.after) for step in graph.instantiate()._plan.steps) < 10 * len(graph.nodes)


def test_launches_of_one_kernel_are_merged(device, stream, axpy):
    need(device, "merged_launches")
    graph, y = chains(device, stream, axpy, 16, 4)
    assert "64 launches became 4" in graph.explain()
    graph.launch(stream)
    assert (y.numpy() == 4).all()


def test_copies_and_fills_are_fused(device, stream):
    need(device, "fused_copies")
    rows = device.zeros((20, 100), "uint8")
    with stream.capture() as graph:
        for row in rows[1:10]:
            stream.copy(row, rows[0])
        for row in rows[10:]:
            stream.fill(row, 1)
    assert "19 copies and fills became 1 kernel(s)" in graph.explain()


def test_a_chain_of_kernels_starts_early(device, stream, axpy):
    need(device, "early_launch")
    assert "7 kernels start early" in chains(device, stream, axpy, 1, 8)[0].explain()


def test_kernels_of_an_image_start_early(gpu):
    need(device := gpu, "early_launch")
    stream = device.stream()
    loaded = device.load(device.compile(KERNELS).image).kernel("stamp", rt.Out, "int64", "int32", "int32")
    target = device.alloc(8)
    with stream.capture() as graph:
        for salt in range(4):
            stream.launch(loaded, 1, 8, target, 1, 8, salt)
    assert "3 kernels start early" in graph.explain()


def test_a_placed_wait_is_kept_only_where_it_cannot_race(gpu):
    need(device := gpu, "early_launch")
    stream = device.stream()
    late = device.compile(KERNELS).kernel("late", rt.In, rt.In, rt.Out, "int32", "int32")
    constant, a, b = (device.zeros(8, "uint8") for _ in range(3))
    with stream.capture() as graph:
        stream.launch(late, 1, 8, constant, a, b, 8, 1)
        stream.launch(late, 1, 8, b, b, a, 8, 1)
    assert "1 kernels start early, and 1 wait where their authors placed" in graph.explain()
    assert "reads argument 0 before its wait" in graph.explain()


@pytest.mark.parametrize("writer", range(7))
def test_a_placed_wait_may_follow_reads_of_what_only_later_nodes_write(gpu, writer):
    need(device := gpu, "early_launch")
    stream = device.stream()
    late = device.compile(KERNELS).kernel("late", rt.In, rt.In, rt.Out, "int32", "int32")
    rows = device.asarray(np.arange(64, dtype="uint8").reshape(8, 8))

    def chain(stream):
        for number in range(7):
            stream.launch(late, 1, 8, rows[writer + 1], rows[number], rows[number + 1], 8, 1)

    with stream.capture() as graph:
        chain(stream)
    assert f"6 kernels start early, and {writer + 1} wait where their authors placed" in graph.explain()
    graph.verify(chain)


def test_choosing_a_schedule_runs_nothing_an_extra_time(device, stream, axpy):
    graph, y = chains(device, stream, axpy, 2, 3)
    assert "will time it" in graph.explain()
    for _ in range(48):
        graph.launch(stream)
        stream.synchronize()
    assert (y.numpy() == 3 * 48).all()
    assert "µs against" in graph.explain()


def test_a_plugin_can_add_a_pass(cpu, monkeypatch):
    def brighten(steps):
        for step in steps:
            if isinstance(step.op, FillOp):
                step.op = dataclasses.replace(step.op, byte=255)
        return steps, "made it white"

    monkeypatch.setitem(cpu._driver.hooks, "graph_passes", lambda: [GraphPass("paint", brighten)])
    stream, target = cpu.stream(), cpu.zeros(4, "uint8")
    with stream.capture() as graph:
        stream.fill(target, 1)
    graph.launch(stream)
    assert "paint: made it white" in graph.explain()
    assert (target.numpy() == 255).all()


@pytest.mark.parametrize("optimized", [False, True])
def test_drawings_have_labels_source_lines_and_edges(cpu, optimized):
    stream, rows = cpu.stream(), cpu.zeros((3, 8), "uint8")
    with stream.capture() as graph:
        for row in rows:
            stream.fill(row, 1)
    drawing = graph.draw(optimized)
    place = f"test_passes.py:{graph.nodes[0].source.line}"
    assert drawing.dot().count(place) == 3
    assert drawing.dot().count("->") == (0 if optimized else 2)
    texts = [element.text for element in ElementTree.fromstring(drawing.svg()).iter() if element.text]
    assert {"0: fill", "2: fill", place} <= set(texts)
    assert graph._repr_svg_() == graph.draw().svg()


def test_a_label_stays_text_in_a_drawing(cpu):
    def function():
        pass

    function.__name__ = '"];<a>&\\\n'
    stream = cpu.stream()
    with stream.capture() as graph:
        stream.call(function)
    assert r'label="0: \"];<a>&amp;\\?\n' in graph.draw().dot()
    assert '0: "];<a>&\\?' in [element.text for element in ElementTree.fromstring(graph.draw().svg()).iter()]


def test_a_small_graph_with_grouped_steps_is_also_timed_in_plain_branches(device, stream, axpy):
    need(device, "merged_launches")
    graph, y = chains(device, stream, axpy, 2, 2)
    for _ in range(48):
        graph.launch(stream)
        stream.synchronize()
    assert (y.numpy() == 2 * 48).all()
    assert "in parallel branches" in graph.explain()
