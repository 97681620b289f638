"""The bindings against vendors' own headers and libraries, which fetch.sh brings.

A stand-in that is built against a vendor's header has that vendor's signatures and constants, so a plugin
that passes the kit on it agrees with the header.
"""

import re
import subprocess
from dataclasses import replace

import pytest
from infinirt_ascend.acl import STATUSES

import infinirt_core as rt
from infinirt_core.backends.cudalike.library import PrefixedApi
from infinirt_core.conformance.fixtures import AXPY_SOURCE
from infinirt_core.plugin.library import Library
from tests.support import compiled_for, install_plugin, run_python
from tests.vendors.standins import INSTALLS, build
from tests.vendors.support import assert_passes, fetched

CUDARTS = {
    11: "cuda11/nvidia/cuda_runtime/lib/libcudart.so.11.0",
    12: "cuda12/nvidia/cuda_runtime/lib/libcudart.so.12",
}


def exported(library):
    listing = subprocess.run(
        ["nm", "-D", "--defined-only", library], capture_output=True, text=True, check=True
    )
    return set(re.findall(r" T (\w+)", listing.stdout))


def calls_of(stand_in, prefix):
    return {name for name in exported(stand_in) if name.startswith(prefix)}


@pytest.mark.parametrize("defines", ["", "PACKED_ARGUMENTS"])
def test_ascend_agrees_with_ascendcls_headers(defines, tmp_path):
    include = fetched("ascend/torch_npu/include")
    assert_passes(
        "ascend",
        build(INSTALLS["ascend"], tmp_path, f'VENDOR_HEADER="acl/acl.h" {defines}', [f"-I{include}"]),
    )
    headers = "".join(path.read_text(errors="replace") for path in (include / "acl").rglob("*.h"))
    for name in calls_of(tmp_path / INSTALLS["ascend"].library, "acl"):
        assert re.search(rf"\b{name}\(", headers), name
    for code, (name, _) in STATUSES.items():
        assert re.search(rf"\b{name}[ =]+{code}\b", headers), name


def test_amd_agrees_with_hips_header_and_library(tmp_path):
    flags = [f"-I{fetched('hip/usr/include')}", "-D__HIP_PLATFORM_AMD__", "-w"]
    assert_passes("amd", build(INSTALLS["amd"], tmp_path, 'VENDOR_HEADER="hip/hip_runtime_api.h"', flags))
    absent = calls_of(tmp_path / INSTALLS["amd"].library, "hip") - exported(
        fetched("hip/usr/lib/*/libamdhip64.so.5")
    )
    # Both are optional. HIP 5.2 declares the first without exporting it, and the second came with ROCm 7.2.
    assert absent == {"hipLaunchHostFunc", "hipKernelGetParamInfo"}


@pytest.mark.parametrize("version", CUDARTS)
def test_the_shared_implementation_agrees_with_libcudart(version, tmp_path):
    real = fetched(CUDARTS[version])
    flags = [f"-I{real.parents[1] / 'include'}", f"-I{fetched('crt/nvidia/*/include')}"]
    install = replace(INSTALLS["iluvatar"], defines="PREFIX=cuda" + " FIVE_ARGUMENTS" * (version == 11))
    assert_passes("iluvatar", build(install, tmp_path, 'VENDOR_HEADER="cuda_runtime_api.h"', flags))
    assert calls_of(tmp_path / install.library, "cuda") <= exported(real)

    api = PrefixedApi(Library(str(real)), "cuda", {})
    assert api.not_ready == 600
    kinds = {
        2: rt.OutOfMemoryError,
        35: rt.LibraryNotFoundError,
        100: rt.DeviceNotFoundError,
        200: rt.CompileError,
    }
    kinds |= {1: rt.DeviceError, 700: rt.DeviceLostError, 801: rt.UnsupportedError, 901: rt.CaptureError}
    assert {status: type(api.error(status, "a call")) for status in kinds} == kinds


@pytest.mark.parametrize("version", [*CUDARTS, "installed"])
def test_the_shared_implementation_passes_on_a_real_gpu(gpu, version, tmp_path):
    from cuda import pathfinder

    library = (
        fetched(CUDARTS[version])
        if version in CUDARTS
        else pathfinder.load_nvidia_dynamic_lib("cudart").abs_path
    )
    install_plugin(tmp_path, "cudart", "from tests.vendors.cudart import plugin", attribute="plugin")
    (image := tmp_path / "axpy.ptx").write_bytes(compiled_for(75, AXPY_SOURCE)["PTX"])
    env = {"INFINIRT_CUDART_LIBRARY": str(library)}
    done = run_python(
        "-m",
        "infinirt_core",
        "check",
        "cudart",
        "--kernels",
        image,
        "--timeout",
        "40",
        env=env,
        path=[tmp_path],
    )
    assert done.returncode == 0, done.stdout
    assert "test_capture_sees_work_queued_through_the_raw_handle PASSED" in done.stdout
    assert "test_a_graph_replays_launches PASSED" in done.stdout
