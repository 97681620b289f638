"""NVIDIA's libcudart as a CUDA-like vendor: how the shared implementation is tried on real hardware."""

from infinirt_core.backends.cudalike import CudaLike, DriverApi, Runtime, Search

plugin = CudaLike(
    "cudart",
    Runtime(
        "cuda", Search(["libcudart.so.13"]), driver=DriverApi("cu", ["libcuda.so.1"]), orders_replays=True
    ),
)
