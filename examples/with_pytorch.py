"""Share tensors with PyTorch in both directions and, on a GPU, optimise a graph that PyTorch captured."""

import torch

import infinirt_core as rt
from examples.kernels import compile_axpy

place = "cuda" if torch.cuda.is_available() else "cpu"
device = rt.device("nvidia" if place == "cuda" else "cpu")
stream, x, y = device.stream(), torch.arange(8.0, device=place), device.zeros(8)

stream.launch(compile_axpy(device), 1, 8, x, y, 2.0, 8)
assert torch.equal(torch.from_dlpack(y), 2 * x)
print(torch.from_dlpack(y))

if device.capabilities["foreign_graphs"]:
    source, target = torch.rand(64, 4096, device=place), torch.zeros(64, 4096, device=place)
    with torch.cuda.graph(theirs := torch.cuda.CUDAGraph(keep_graph=True)):
        for row in range(64):
            target[row].copy_(source[63 - row])
    graph = rt.optimize(theirs, keep=[source, target])
    graph.launch(stream)
    stream.synchronize()
    assert torch.equal(target, source.flip(0))
    print(graph.explain())
