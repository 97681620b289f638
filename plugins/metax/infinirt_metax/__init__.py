"""MetaX GPUs, through MACA. Not verified on hardware."""

from infinirt_core.backends.cudalike import CudaLike, Rtc, Runtime, Search

plugin = CudaLike(
    "metax",
    Runtime(
        "mc",
        Search(["libmcruntime.so"], ["MACA_PATH"], ["/opt/maca"]),
        assumptions=[
            "its copy kinds, stream and event flags and capture modes have CUDA's numbers",
            "compiled code has the vendor's warps, which may be wider than 32",
        ],
        compiler=Rtc("mcrtc", "Bitcode"),
    ),
)
