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
            "its DLPack type is 22, as in mcTVM, though DLPack has assigned it none",
        ],
        dlpack_type=22,
        compiler=Rtc("mcrtc", "Bitcode"),
        default_stream=None,
    ),
)
