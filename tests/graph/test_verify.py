import pytest

import infinirt_core as rt


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"row": 1}, "node 0 .* in dst: the graph has 16 bytes"),
        ({"byte": 2}, "node 0 .* its byte: the graph has 1, and the step 2"),
        ({"data": 2}, "node 1 .* in src: the data that the step uploads has changed"),
        ({"grid": 2}, "node 2 .* its grid"),
        ({"factor": 0.25}, "node 2 .* argument 2: the graph has 0.5"),
        ({"more": True}, "goes on to node 3"),
    ],
)
def test_the_first_difference_is_named(device, stream, axpy, change, finding):
    rows, now = (
        device.zeros((3, 4)),
        {"row": 0, "byte": 1, "data": 1, "grid": 1, "factor": 0.5, "more": False},
    )

    def step(on):
        on.fill(rows[now["row"]], now["byte"])
        on.launch(
            axpy, now["grid"], 4, device.asarray([now["data"]] * 4, "float32"), rows[2], now["factor"], 4
        )
        if now["more"]:
            on.fill(rows, 0)

    with stream.capture() as graph:
        step(stream)
    graph.verify(step)
    now |= change
    with pytest.raises(rt.CheckError, match=finding):
        graph.verify(step)
    assert not rows.numpy().any()


def test_a_kernel_that_reads_more_than_it_declares_is_found(device, stream, axpy):
    x, y = device.zeros(1 << 24), device.zeros(2)

    def step():
        for byte in range(50, 60):
            stream.fill(x[1:], byte)
        stream.launch(axpy, 1, 2, x[:1], y, 1.0, 2)

    with stream.capture() as graph:
        step()
    with pytest.raises(rt.CheckError, match=r"argument 1 of node 10 .* more than it declares"):
        graph.verify(step)
    assert not x.numpy().any() and not y.numpy().any()
