"""AMD GPUs, through HIP. Not verified on hardware."""

from infinirt_core.backends.cudalike import HIPRTC, CudaLike, Runtime, Search

plugin = CudaLike(
    "amd",
    Runtime(
        "hip",
        Search(
            ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
            ["ROCM_PATH", "ROCM_HOME"],
            ["/opt/rocm"],
            bundled_in=["torch/lib"],
        ),
        renamed={"MallocHost": "HostMalloc", "FreeHost": "HostFree"},
        look_alikes={"libgalaxyhip.so*": "Hygon"},
        dlpack_type=10,
        compiler=HIPRTC,
        queries_in_capture=False,
        default_stream=0,
    ),
)
