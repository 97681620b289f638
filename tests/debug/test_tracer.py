import json
import time

import pytest

import infinirt_core as rt
from infinirt_core._engine.queue import current_observers
from infinirt_core.conformance.fixtures import gated


def test_a_trace_has_a_lane_a_stream_with_device_times_and_labels(device, tmp_path):
    first, second = device.stream(name='fi"rst'), device.stream(name="second")
    x, path = device.zeros(8), tmp_path / "tracé.json"
    with first.capture() as graph:
        first.fill(x, 0)
    with rt.trace(path):
        first.call(time.sleep, 0.03)
        second.wait(first.record())
        with rt.label("</b>\n"):
            second.fill(x, 1)
            graph.launch(second)
    assert current_observers() is None
    events = json.loads(path.read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = {event["name"]: event for event in events if event["ph"] == "X"}
    sleep, fill, label = spans["sleep"], spans["</b>\n: fill"], spans["</b>\n"]
    assert 'fi"rst' in lanes[sleep["tid"]] and "second" in lanes[fill["tid"]]
    assert spans["</b>\n: graph of 1 nodes"]["tid"] == fill["tid"]
    assert sleep["dur"] > 25_000
    assert fill["ts"] >= sleep["ts"] + sleep["dur"] - 5
    assert label["pid"] != fill["pid"]
    assert fill["args"]["source"].startswith(__file__)


def test_a_trace_is_written_when_the_block_fails(cpu, tmp_path):
    with pytest.raises(ZeroDivisionError), rt.trace(tmp_path / "trace.json"):
        cpu.stream().fill(cpu.zeros(1), 0)
        divmod(1, 0)
    assert '"fill"' in (tmp_path / "trace.json").read_text()


def test_a_path_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(rt.ArgumentError, match="cannot be written"), rt.trace(tmp_path / "absent/trace.json"):
        pytest.fail("the block ran")


def test_labels_are_nvtx_ranges(gpu, monkeypatch):
    nvtx, calls = pytest.importorskip("nvtx"), []
    push, pop = nvtx.push_range, nvtx.pop_range
    monkeypatch.setattr(nvtx, "push_range", lambda text, **more: calls.append(text) or push(text, **more))
    monkeypatch.setattr(nvtx, "pop_range", lambda domain: calls.append("pop") or pop(domain))
    with rt.label("step"):
        assert calls == ["step"]
    assert calls == ["step", "pop"]


def spans_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_each_replays_nodes_lie_within_it_and_within_their_labels(device, stream, tmp_path):
    x, path = device.zeros(8, "uint8"), tmp_path / "trace.json"
    with stream.capture() as graph:
        with rt.label("layer"):
            stream.call(time.sleep, 0.005)
            stream.copy(x[4:], x[:4])
        stream.fill(x[:4], 1)
    with rt.trace(path):
        with gated(stream):  # So that several are in flight.
            for _ in range(3):
                graph.launch(stream)
        stream.synchronize()
        graph.launch(stream)
    spans = [span for span in spans_in(path) if span["name"] != "<lambda>"]
    assert [span["name"] for span in spans] == ["graph of 3 nodes", "layer", "sleep", "copy", "fill"] * 4
    assert x.numpy().all() and len({span["tid"] for span in spans}) == 1
    for whole, layer, sleep, copy, fill in zip(*[iter(spans)] * 5, strict=True):
        assert whole["ts"] <= layer["ts"] == sleep["ts"] < copy["ts"] - 4000 < fill["ts"]
        assert fill["ts"] + fill["dur"] <= whole["ts"] + whole["dur"] + 1
        assert copy["args"] == {"node": "1", "source": str(graph.nodes[1].source), "label": "layer"}
    with rt.trace(path, nodes=False):
        graph.launch(stream)
    assert [span["name"] for span in spans_in(path)] == ["graph of 3 nodes"]


def test_a_traced_replay_keeps_its_events_and_no_lane_overlaps(device, stream, other, tmp_path):
    x, path = device.zeros((2, 1 << 22), "uint8"), tmp_path / "trace.json"
    with stream.capture() as graph:
        other.wait(stream.record())
        other.fill(x[0], 1)
        stream.fill(x[1], 2)
        point = stream.record()
        stream.wait(other.record())
    with rt.trace(path):
        graph.launch(stream)
        point.synchronize()
    first, second = sorted((span for span in spans_in(path) if span["name"] == "fill"), key=lambda s: s["ts"])
    assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 0.01
