"""Serve many batch sizes from a few graphs, by padding each batch to a bucket."""

import numpy as np

import infinirt_core as rt
from examples.kernels import compile_axpy

device = rt.device(require="compile")
axpy, stream = compile_axpy(device), device.stream()


@rt.graphed(buckets=[1, 2, 4, 8], params=["scale"])
def step(stream: rt.Stream, x: rt.TensorView, scale: float) -> rt.TensorView:
    out = device.zeros(x.shape)
    stream.launch(axpy, len(x), 64, x, out, scale, x.size)
    return out


step.prepare(stream, device.zeros((1, 64)), 1.0)  # Capture every bucket ahead of time.
for rows in (3, 4, 7, 1, 3, 12):  # 12 is above the largest bucket, so that call runs eagerly.
    batch = np.ones((rows, 64), "float32")
    assert (step(stream, device.asarray(batch), rows).numpy() == rows * batch).all()
print(step.stats())
