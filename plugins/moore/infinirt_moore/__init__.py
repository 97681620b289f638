"""Moore Threads GPUs, through MUSA. Not verified on hardware."""

from infinirt_core.backends.cudalike import Card, CudaLike, DriverApi, Rtc, Runtime, Search


def _flags(card: Card) -> list[str]:
    major, minor = card.capability
    return [f"--gpu-architecture=mp_{major}{minor}"] if major else []


plugin = CudaLike(
    "moore",
    Runtime(
        "musa",
        Search(
            ["libmusart.so", "libmusart.so.5", "libmusart.so.4"],
            ["MUSA_ROOT", "MUSA_HOME", "MUSA_PATH"],
            ["/usr/local/musa"],
        ),
        driver=DriverApi("mu", ["libmusa.so.1", "libmusa.so"]),
        assumptions=[
            "its runtime's copy kinds, stream and event flags and capture modes have CUDA's numbers",
            "its runtime and driver share streams and the current context, as CUDA's do",
            "compiled code has the vendor's warps, which may be wider than 32",
        ],
        compiler=Rtc("mtrtc", "FatBin", ["libmtrtc.so*"], _flags),
    ),
)
