"""Mars GPUs, through HPCC. Not verified on hardware."""

from infinirt_core.backends.cudalike import CudaLike, Rtc, Runtime, Search

plugin = CudaLike(
    "mars",
    Runtime(
        "hc",
        Search(["libhcruntime.so"], ["HPCC_PATH"], ["/opt/hpcc"]),
        assumptions=[
            "its copy kinds, stream and event flags and capture modes have CUDA's numbers",
            "its stream, module, compiler and host-function calls, where it has them, take MetaX's arguments",
            "compiled code has the vendor's warps, which may be wider than 32",
        ],
        compiler=Rtc("hcrtc", "Bitcode"),
    ),
)
