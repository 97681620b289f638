"""T-Head PPUs, through their SDK's imitation of CUDA. Not verified on hardware."""

from infinirt_core.backends.cudalike import Card, CudaLike, DriverApi, Rtc, Runtime, Search
from infinirt_core.plugin.errors import UnsupportedError

_TARGETS = {(8, 0): "ppu001", (8, 9): "ppu0015"}


def _flags(card: Card) -> list[str]:
    if card.capability not in _TARGETS:
        raise UnsupportedError(f"hgrtc's target is not known for the capability {card.capability}")
    return [f"--ppu-arch={_TARGETS[card.capability]}"]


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
        assumptions=["its imitation of CUDA's driver loads hgrtc's images"],
        compiler=Rtc("hgrtc", "HGBIN", ["libhgrtc.so*"], _flags),
    ),
)
