"""Hygon DCUs, through DTK's HIP or else its CUDA layer. Not verified on hardware."""

from infinirt_core.backends.cudalike import HIPRTC, CudaLike, DriverApi, Runtime, Search

_VARIABLES, _ROOTS, _MARKS = ["DTK_ROOT", "ROCM_PATH"], ["/opt/dtk"], ["libgalaxyhip.so*"]

plugin = CudaLike(
    "hygon",
    Runtime(
        "hip",
        Search(
            ["libgalaxyhip.so.5", "libamdhip64.so"],
            _VARIABLES,
            _ROOTS,
            ["lib", "hip/lib"],
            on_loader_path=False,
        ),
        renamed={"MallocHost": "HostMalloc", "FreeHost": "HostFree"},
        marks=_MARKS,
        assumptions=["DTK's constants equal AMD's"],
        compiler=HIPRTC,
        queries_in_capture=False,
        default_stream=0,
    ),
    Runtime(
        "cuda",
        Search(
            ["libcudart.so"],
            _VARIABLES,
            _ROOTS,
            ["cuda/lib64", "cuda/cuda/lib64", "cuda/cuda-*/lib64"],
            on_loader_path=False,
        ),
        driver=DriverApi("cu", ["libcuda.so"]),
        marks=_MARKS,
    ),
)
