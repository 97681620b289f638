from dataclasses import replace

import infinirt_core as rt
from tests.docs import reference


def test_public_docstrings_give_arguments_result_errors_and_ownership():
    assert reference.all_gaps(reference.entries()) == []


def test_a_bare_docstring_is_found_wanting():
    known = {entry.name: replace(entry, doc="Does it.") for entry in reference.entries()}
    assert reference.gaps(known["stream_end_capture"], known) == [
        "`CaptureError`",
        "its result",
        "its result's lifetime",
    ]
    assert reference.gaps(known["Stream.fill"], known) == ["`dst`", "`byte`"]


def test_every_public_attribute_is_described(cpu):
    stream, module = cpu.stream(), cpu.compile("__global__ void f() {}")
    with stream.capture() as graph:
        stream.fill(cpu.alloc(8), 0)
    samples = [cpu, stream, module, module.kernel("f"), cpu.alloc(8), cpu.empty(8), cpu.event(), graph]
    for sample in [
        *samples,
        graph.instantiate(),
        graph.nodes[0],
        graph.draw(),
        rt.graphed(lambda: None).stats(),
    ]:
        section = reference.class_section(type(sample))
        names = [name for name in dir(sample) if not name.startswith("_")]
        assert [name for name in names if f"`{name}`" not in section and f".{name}" not in section] == [], (
            sample
        )
