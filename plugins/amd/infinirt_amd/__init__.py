"""AMD GPUs, through HIP. Not verified on hardware."""

from ctypes import c_size_t, c_uint, c_void_p

from infinirt_core.backends.cudalike import HIPRTC, CudaLike, NodeLayouts, Runtime, Search, layout

_NODES = NodeLayouts(
    layout(
        blockDim=c_uint * 3,
        extra=c_void_p,
        func=c_void_p,
        gridDim=c_uint * 3,
        kernelParams=c_void_p,
        sharedMemBytes=c_uint,
    ),
    layout(dst=c_void_p, elementSize=c_uint, height=c_size_t, pitch=c_size_t, value=c_uint, width=c_size_t),
    layout(fn=c_void_p, userData=c_void_p),
)

plugin = CudaLike(
    "amd",
    Runtime(
        "hip",
        Search(
            ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
            ["ROCM_PATH", "ROCM_HOME"],
            ["/opt/rocm"],
            bundled_in=["torch/lib", "_rocm_sdk_core/lib"],  # The second is AMD's rocm-sdk wheel.
        ),
        renamed={"MallocHost": "HostMalloc", "FreeHost": "HostFree"},
        look_alikes={"libgalaxyhip.so*": "Hygon"},
        dlpack_type=10,
        compiler=HIPRTC,
        nodes=_NODES,
        queries_in_capture=False,
        default_stream=0,
        param_call="KernelGetParamInfo",  # Since ROCm 7.2. It takes a module's function for a kernel.
    ),
)
