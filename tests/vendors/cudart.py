"""NVIDIA's libcudart as a CUDA-like vendor: how the shared implementation is tried on real hardware."""

from ctypes import c_size_t, c_uint, c_void_p

from infinirt_core.backends.cudalike import CudaLike, DriverApi, NodeLayouts, Rtc, Runtime, Search, layout

# The driver's first CUDA_KERNEL_NODE_PARAMS, then cudaMemsetParams and cudaHostNodeParams.
NODES = NodeLayouts(
    layout(
        func=c_void_p,
        gridDim=c_uint * 3,
        blockDim=c_uint * 3,
        sharedMemBytes=c_uint,
        kernelParams=c_void_p,
        extra=c_void_p,
    ),
    layout(dst=c_void_p, pitch=c_size_t, value=c_uint, elementSize=c_uint, width=c_size_t, height=c_size_t),
    layout(fn=c_void_p, userData=c_void_p),
)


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
        nodes=NODES,
        orders_replays=True,
    ),
)
