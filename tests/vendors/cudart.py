"""NVIDIA's libcudart as a CUDA-like vendor: how the shared implementation is tried on real hardware."""

from infinirt_nvidia.graph.build import NODE_LAYOUTS

from infinirt_core.backends.cudalike import CudaLike, DriverApi, Rtc, Runtime, Search


def flags(card):
    major, minor = card.capability
    return [f"-arch=sm_{major}{minor}", "-std=c++17"]


plugin = CudaLike(
    "cudart",
    Runtime(
        "cuda",
        Search(["libcudart.so.13"]),
        driver=DriverApi("cu", ["libcuda.so.1"]),
        compiler=Rtc("nvrtc", "CUBIN", ["libnvrtc.so.1?"], flags),
        nodes=NODE_LAYOUTS,  # The runtime lays out fills and host calls as the driver does.
        orders_replays=True,
    ),
)
