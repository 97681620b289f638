"""Split a two-layer perceptron's hidden units over the ranks, and replay one graph on each rank.

    torchrun --nproc-per-node 2 -m examples.tensor_parallel

torch.distributed all-reduces infinirt's memory. With NCCL that is captured; with gloo it is an eager segment.
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist

import infinirt_core as rt

SOURCE = """
extern "C" __global__ void matvec(const float* w, const float* x, float* y, int rows, int columns,
                                  float least) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sum = 0;
    for (int i = 0; i < columns; ++i) sum += w[row * columns + i] * x[i];
    y[row] = fmaxf(sum, least);
}"""
WIDTH, HIDDEN, LAYERS = 256, 1024, 3


def all_reduce_on_host(stream: rt.Stream, tensor: rt.TensorView) -> None:
    dist.all_reduce(torch.from_dlpack(tensor))  # The export waits for the work queued before it.


def main(device: rt.Device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    rng = np.random.default_rng(0)
    up, down = (rng.normal(0, 0.05, shape).astype("float32") for shape in ((HIDDEN, WIDTH), (WIDTH, HIDDEN)))
    my_up, my_down = (
        device.asarray(np.array_split(whole, ranks, axis)[rank]) for axis, whole in enumerate((up, down))
    )
    x, hidden, stream = device.zeros(WIDTH), device.zeros(len(my_up)), device.stream()
    matvec = device.compile(SOURCE).kernel("matvec", rt.In, rt.In, rt.Out, "int32", "int32", "float32")

    def step() -> None:
        for _ in range(LAYERS):
            stream.launch(matvec, -(-len(hidden) // 64), 64, my_up, x, hidden, *my_up.shape, 0.0)
            stream.launch(matvec, WIDTH // 64, 64, my_down, hidden, x, *my_down.shape, -np.inf)
            if dist.get_backend() == "nccl":
                with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
                    dist.all_reduce(torch.from_dlpack(x))
            else:
                stream.eager(all_reduce_on_host, x)

    step()  # NCCL connects its ranks at its first call, which cannot be captured.
    with stream.capture() as graph:
        step()
    for _ in range(3):
        stream.copy(x, expected := rng.normal(0, 1, WIDTH).astype("float32"))
        graph.launch(stream)
        for _ in range(LAYERS):
            expected = down @ np.maximum(up @ expected, 0)
        np.testing.assert_allclose(x.numpy(), expected, rtol=1e-3, atol=1e-4)
    print(f"rank {rank} of {ranks} on {device} matches one process, with {dist.get_backend()}\n", end="")
    graph.close()
    device.trim()  # NCCL's communicator waits for the graphs that use it to be destroyed.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="nvidia" if torch.cuda.is_available() else "cpu", choices=["cpu", "nvidia"]
    )
    chosen = rt.device(parser.parse_args().device)
    if chosen.type == "nvidia":
        torch.cuda.set_device(chosen.index)
    dist.init_process_group("nccl" if chosen.type == "nvidia" else "gloo")
    main(chosen)
    dist.destroy_process_group()
