"""Iluvatar GPUs, through CoreX's imitation of CUDA 10.2. Not verified on hardware."""

from infinirt_core.backends.cudalike import CudaLike, DriverApi, Runtime, Search

plugin = CudaLike(
    "iluvatar",
    Runtime(
        "cuda",
        Search(
            ["libcudart.so.10.2", "libcudart.so"],
            ["COREX_HOME"],
            ["/usr/local/corex"],
            ["lib64"],
            on_loader_path=False,
        ),
        driver=DriverApi("cu", ["libcuda.so.1"]),
        marks=["libixthunk.so*", "libixml.so*"],
    ),
)
