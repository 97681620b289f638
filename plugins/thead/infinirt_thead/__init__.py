"""T-Head PPUs, through their SDK's imitation of CUDA. Not verified on hardware."""

from infinirt_core.backends.cudalike import CudaLike, DriverApi, Runtime, Search

plugin = CudaLike(
    "thead",
    Runtime(
        "cuda",
        Search(
            ["libcudart.so", "libcudart.so.13"],
            ["THEAD_CUDA_ROOT", "PPU_CUDA_ROOT", "PPU_SDK_ROOT", "PPU_SDK"],
            ["/usr/local/PPU_SDK"],
            ["CUDA_SDK/lib64", "lib64", "CUDA_SDK/targets/*-linux/lib", "targets/*-linux/lib"],
            on_loader_path=False,
        ),
        driver=DriverApi("cu", ["libcuda.so.1"]),
        marks=["libhggc.so*"],
    ),
)
