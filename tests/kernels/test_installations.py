"""Which NVRTC and which headers are taken, among those that other packages and toolkits have installed."""

import sys

import pytest

import infinirt_core as rt
from infinirt_core.backends.rtc import nvrtc

ARCHITECTURES = {12: [50, 70, 75, 80, 90, 100, 120], 13: [75, 80, 90, 100, 110, 120]}
RUNTIME = ["include/cuda_fp16.h", "include/cuda_runtime_api.h"]
CORE = {
    "nvidia/cuda_nvrtc": ["lib/libnvrtc.so.12"],
    "nvidia/cuda_runtime": RUNTIME,
    "nvidia/cuda_cccl": ["include/cuda/std/cstdint"],
    "nvidia/cuda_nvcc": ["include/crt/mma.h"],
}
PYTORCH = ["lib/libnvrtc.so.13", *RUNTIME]
HEADERS = [*RUNTIME, "include/cccl/cuda/std/cstdint", "include/crt/mma.h"]
WHOLE = [*PYTORCH, *HEADERS]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out files in a machine that has no others. It returns a function of a driver and a GPU."""

    def no_library(name):
        raise OSError(name)

    monkeypatch.setattr(nvrtc, "Library", no_library)
    monkeypatch.setattr(nvrtc, "_TOOLKIT_VARIABLES", ())
    monkeypatch.setattr(nvrtc, "_USUAL_TOOLKIT", str(tmp_path / "toolkit"))
    monkeypatch.setattr(nvrtc.Nvrtc, "_facts", lambda self: [[self.major, 0], ARCHITECTURES[self.major]])

    def compiler(driver, architecture):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            return nvrtc.find_nvrtc.__wrapped__(driver, architecture).for_gpu(architecture)

    def install(packages):
        for folder, names in packages.items():
            for path in (tmp_path / folder / name for name in names):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"#define CUDART_VERSION {12090 if folder in CORE else 13000}\n")
        return compiler

    return install


@pytest.mark.parametrize(
    ("others", "driver", "architecture", "folder", "target"),
    [
        ({}, 12, 80, "cuda_nvrtc", "sm_80"),
        ({}, 13, 90, "cuda_nvrtc", "sm_90a"),
        ({}, 13, 110, "cuda_nvrtc", "compute_100"),
        ({"nvidia/cu13": PYTORCH}, 13, 90, "cu13", "sm_90a"),
        ({"nvidia/cu13": PYTORCH}, 13, 130, "cu13", "compute_120"),
        ({"nvidia/cu13": WHOLE}, 12, 90, "cuda_nvrtc", "sm_90a"),
        ({"nvidia/cu13": WHOLE}, 13, 70, "cuda_nvrtc", "sm_70"),
        ({"toolkit": WHOLE}, 13, 90, "cuda_nvrtc", "sm_90a"),
        ({"toolkit": WHOLE}, 13, 110, "toolkit", "sm_110a"),
    ],
)
def test_the_compiler_fits_the_driver_and_the_gpu(install, others, driver, architecture, folder, target):
    compiler = install(CORE | others)(driver, architecture)
    assert compiler.path.split("/")[-3] == folder
    assert f"-arch={target}" in compiler.flags


@pytest.mark.parametrize(
    ("packages", "folders"),
    [
        (CORE | {"toolkit": HEADERS}, ["cuda_runtime", "cuda_cccl", "cuda_nvcc"]),
        (CORE | {"nvidia/cu13": WHOLE}, ["cu13"]),
        ({"nvidia/cu13": WHOLE}, ["cu13"]),
        (CORE | {"nvidia/cu13": PYTORCH, "toolkit": HEADERS}, ["cu13", "toolkit"]),
        (CORE | {"nvidia/cu13": PYTORCH}, ["cuda_runtime", "cuda_cccl", "cuda_nvcc", "cu13"]),
    ],
)
def test_headers_come_from_one_whole_version(install, packages, folders):
    found = install(packages)(13, 90).folders
    assert [each.split("/")[-2] for each in found if each.endswith("/include")] == folders


@pytest.mark.parametrize(
    ("packages", "driver", "architecture", "message"),
    [
        (CORE, 11, 80, "has CUDA 11.*update the driver$"),
        (CORE, 12, 35, "no longer supports sm_35$"),
        ({}, 13, 90, "install nvidia-cuda-nvrtc-cu12$"),
        ({"nvidia/cu13": WHOLE}, 12, 90, "install nvidia-cuda-nvrtc-cu12$"),
        ({"nvidia/cu13": WHOLE}, 13, 70, "no longer supports sm_70.*install nvidia-cuda-nvrtc-cu12$"),
    ],
)
def test_an_error_names_the_remedy_if_there_is_one(install, packages, driver, architecture, message):
    with pytest.raises(rt.UnsupportedError, match=message):
        install(packages)(driver, architecture)
