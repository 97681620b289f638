"""Which library a plugin takes."""

import os
from dataclasses import replace

import pytest

from tests.support import run_script
from tests.vendors.standins import COMPILERS, HERE, INSTALLS, build, compile_front
from tests.vendors.support import statuses

CUDA_IMITATORS = ["iluvatar", "thead"]


def nvidia_driver(folder, defines=""):
    return compile_front(folder / "libcuda.so.1", "driver", f"PREFIX=cu {defines}", HERE / "engine.c")


@pytest.mark.parametrize("maker", CUDA_IMITATORS)
def test_a_look_alike_libcuda_is_claimed_by_its_makers_plugin_only(maker, tmp_path):
    install = INSTALLS[maker]
    env = build(install, tmp_path) | {"INFINIRT_NVIDIA_LIBRARY": str(tmp_path / install.driver[0])}
    (rival,) = set(CUDA_IMITATORS) - {maker}
    env |= {f"INFINIRT_{name.upper()}_LIBRARY": str(tmp_path / install.library) for name in (rival, "hygon")}
    found = statuses(env)
    assert [name for name, (status, _) in found.items() if status == "ready"] == ["cpu", maker]
    assert "look-alike" in found["nvidia"][1]
    assert "another vendor's" in found[rival][1]


@pytest.mark.parametrize("maker", ["amd", "hygon"])
def test_a_hip_library_is_claimed_by_its_makers_plugin_only(maker, tmp_path):
    build(INSTALLS[maker], tmp_path)
    if maker == "hygon":
        (tmp_path / "lib/libamdhip64.so").symlink_to("libgalaxyhip.so.5")
    found = statuses({"ROCM_PATH": str(tmp_path)})
    assert [name for name in ("amd", "hygon") if found[name][0] == "ready"] == [maker]


def test_a_runtime_is_not_bound_to_another_vendors_libcuda(tmp_path):
    env = build(INSTALLS["iluvatar"], tmp_path / "corex")
    script = f"""
    import ctypes, pytest
    ctypes.CDLL({str(nvidia_driver(tmp_path / "a/b/c/nvidia"))!r})
    with pytest.raises(rt.LibraryNotFoundError, match="is in this process already"):
        rt.device("iluvatar")
    """
    run_script(script, env=env)


def test_a_stub_ahead_of_the_real_library_is_passed_over(tmp_path):
    stub = compile_front(tmp_path / "stubs/lib/libmusart.so", "driver", "PREFIX=mu STUB", HERE / "engine.c")
    env = {"MUSA_ROOT": str(tmp_path / "stubs")}
    status, reason = statuses(env)["moore"]
    assert status == "no-library"
    assert reason.startswith(f"{stub}: it lacks musaGetDeviceCount")
    assert "not found:" in reason and "/usr/local/musa/lib/libmusart.so" in reason
    assert statuses(env | build(INSTALLS["moore"], tmp_path / "real"))["moore"][0] == "ready"


def test_nvidias_link_stub_is_passed_over(tmp_path):
    stub = nvidia_driver(tmp_path, "STUB")
    assert statuses({"INFINIRT_NVIDIA_LIBRARY": str(stub)})["nvidia"][1].endswith("link stub, not a driver")
    # Where there is a real driver, it is found behind the stub.
    assert (
        statuses({"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"})["nvidia"][0]
        == statuses({})["nvidia"][0]
    )


def test_a_driver_that_is_too_old_is_named_with_what_is_needed(tmp_path):
    env = build(INSTALLS["cambricon"], tmp_path, "MAJOR=4")
    found = statuses(env | {"INFINIRT_NVIDIA_LIBRARY": str(nvidia_driver(tmp_path, "VERSION=10020"))})
    assert "CUDA 10.2, and 11.3 is needed" in found["nvidia"][1]
    assert "CNRT 4.14.1, and 5.0.0 is needed" in found["cambricon"][1]


def test_a_plugin_without_its_library_loads_only_what_the_search_needs():
    script = """
    import sys, pytest
    from infinirt_core.backends import cudalike
    with pytest.raises(rt.LibraryNotFoundError):
        cudalike.CudaLike("acme", cudalike.Runtime("acme", cudalike.Search(["libacmert.so"], [], [])))()
    loaded = {name.rpartition(".")[2] for name in sys.modules if name.startswith(cudalike.__name__ + ".")}
    assert loaded == {"compilers", "library"}, loaded
    assert all(getattr(cudalike, name) for name in cudalike.__all__) and not hasattr(cudalike, "absent")
    """
    run_script(script)


def test_amds_own_wheel_serves_before_an_installed_rocm(tmp_path):
    """The wheel has no links, only each library under its soname."""
    hiprtc = "lib/libhiprtc.so.7", COMPILERS["amd"][1]
    wheel = replace(INSTALLS["amd"], library="lib/libamdhip64.so.7", compiler=hiprtc)
    build(wheel, tmp_path / "site/_rocm_sdk_core")
    script = 'print(rt.device("amd").capabilities["compile"].reason)'
    reason = run_script(script, env=build(INSTALLS["amd"], tmp_path / "rocm"), path=[tmp_path / "site"])
    assert reason.endswith("site/_rocm_sdk_core/lib/libhiprtc.so.7")
