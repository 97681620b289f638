"""Capture some launches, replay them, and see what the optimiser made of them."""

import numpy as np

import infinirt_core as rt
from examples.kernels import compile_axpy

device = rt.device(require="compile")
axpy, stream = compile_axpy(device), device.stream()
x, sums = device.asarray(np.ones(1024, "float32")), device.zeros((8, 1024))

with stream.capture() as graph:
    for _ in range(4):
        for row in sums:
            stream.launch(axpy, 4, 256, x, row, 2.0, 1024)
for _ in range(100):
    graph.launch(stream)

assert (sums.numpy() == 800).all()
print(graph.explain())
