"""Where a vendor's rule differs from CUDA's. The stand-ins follow those rules."""

import shutil
from dataclasses import replace

import pytest

from tests.support import run_script
from tests.vendors.standins import INSTALLS, build
from tests.vendors.support import NO_GPU, statuses

AXPY = """
    import ctypes, os, pytest, time
    device = rt.device(os.environ["INFINIRT_TRUST_GRAPHS"])
    axpy = device.load(b"axpy").kernel("axpy", rt.In, rt.InOut, "float32", "int32")
    x, y, stream = device.asarray([1, 2, 3, 4, 5, 6, 7, 8], "float32"), device.zeros(8), device.stream()
"""


def run_on(backend, root, script, defines="", **env):
    env |= build(INSTALLS[backend], root, defines) | NO_GPU | {"INFINIRT_TRUST_GRAPHS": backend}
    return run_script(AXPY + script, env=env)


@pytest.mark.parametrize("backend", ["ascend", "cambricon"])
@pytest.mark.parametrize("wait", ["stream.synchronize()", "stream.record().synchronize()"])
def test_a_faulted_kernel_raises(backend, wait, tmp_path):
    script = f"""
    stream.launch(axpy, 8, 1, x, y, 2.0, 8)
    with pytest.raises(rt.DeviceError):
        {wait}
    os._exit(0)
    """
    run_on(backend, tmp_path, script, STANDIN_FAULT="kernel-fault")


def test_an_ascend_that_would_hide_faults_is_refused(tmp_path):
    script = """
    import pytest
    with pytest.raises(rt.Error, match="would hide a kernel's faults"):
        rt.device("ascend")
    """
    run_script(script, env=build(INSTALLS["ascend"], tmp_path, "NO_FAILURE_MODE"))


def test_ascend_copies_views_that_are_not_aligned_in_stream_order(tmp_path):
    script = """
    stream.call(time.sleep, 0.05)
    stream.launch(axpy, 8, 1, x, x, 1.0, 8)
    stream.copy(y[1:4], x[2:5])
    print(y[1:5].numpy().tolist())
    """
    assert run_on("ascend", tmp_path, script, "ALIGNED_COPIES") == "[6.0, 8.0, 10.0, 0.0]"


def test_ascend_packs_arguments_before_cann_9_1(tmp_path):
    script = """
    stream.launch(axpy, 8, 1, x, y, 2.0, 3)
    print(y[:4].numpy().tolist())
    """
    assert run_on("ascend", tmp_path, script, "PACKED_ARGUMENTS") == "[2.0, 4.0, 6.0, 0.0]"


def test_ascend_checks_declarations_against_the_binary(tmp_path):
    script = """
    with pytest.raises(rt.ArgumentTypeError, match="has 4 parameters"):
        device.load(b"axpy").kernel("axpy", rt.In)
    with pytest.raises(rt.ArgumentTypeError, match="takes 4 bytes"):
        device.load(b"axpy").kernel("axpy", rt.In, rt.InOut, "float64", "int32")
    """
    run_on("ascend", tmp_path, script)


def test_a_cambricon_cluster_is_a_union_task(tmp_path):
    script = """
    stream.launch(axpy, 8, 1, x, y, 2.0, 8, cluster=4)
    driver = ctypes.CDLL(os.environ["NEUWARE_HOME"] + "/lib64/libcndrv.so")
    print(ctypes.c_int.in_dll(driver, "last_task_class").value, y.numpy()[-1])
    with pytest.raises(rt.ArgumentError, match="union task"):
        stream.launch(axpy, 8, 1, x, y, 2.0, 8, cluster=2)
    """
    assert run_on("cambricon", tmp_path, script) == "4 16.0"


@pytest.mark.parametrize("backend", ["amd", "ascend"])
def test_replays_take_turns_where_the_vendor_does_not_order_them(backend, tmp_path):
    script = """
    log = []
    with stream.capture() as graph:
        stream.call(lambda: (log.append("begin"), time.sleep(0.1)))
        stream.call(log.append, "end")
    graph.launch(stream), graph.launch(device.stream())
    device.synchronize()
    print(*log)
    """
    assert run_on(backend, tmp_path, script) == "begin end begin end"


def test_hip_is_not_asked_about_the_events_of_a_capturing_stream(tmp_path):
    script = """
    stream.call(time.sleep, 0.2)
    assert stream.handle  # So the capture is a native one.
    with stream.capture() as graph:
        temporary = device.empty(5000, "float32")
        stream.copy(temporary[:8], x)
        stream.copy(y, temporary[:8])
    graph.launch(stream)
    print(y.numpy()[-1])
    """
    assert run_on("amd", tmp_path, script) == "8.0"


def test_rocm_has_its_own_default_stream_and_status_for_a_bad_image(tmp_path):
    script = """
    stream.call(time.sleep, 0.1)
    y.__dlpack__()
    with pytest.raises(rt.CompileError, match="InvalidKernelFile"):
        device.load(b"junk")
    """
    run_on("amd", tmp_path, script)


def test_a_rocm_array_on_the_default_stream_is_ordered_through_handle_zero(tmp_path):
    script = """
    import sys, types
    null = types.SimpleNamespace(get_current_stream=lambda index: types.SimpleNamespace(ptr=0))
    null.runtime = types.SimpleNamespace(getDevice=int, runtimeGetVersion=int)
    protocol = {"__dlpack__": staticmethod(y.__dlpack__), "__dlpack_device__": staticmethod(y.__dlpack_device__)}
    array = type("ndarray", (), {"__module__": "cupy", "device": types.SimpleNamespace(id=0), **protocol})()
    sys.modules["cupy"] = types.SimpleNamespace(cuda=null, ndarray=type(array))
    stream.launch(axpy, 8, 1, x, array, 1.0, 8)
    print(y.numpy()[-1], array.__dlpack_device__())
    """
    assert run_on("amd", tmp_path, script) == "8.0 (10, 0)"


def test_metax_exports_once_our_work_is_done(tmp_path):
    script = """
    stream.call(time.sleep, 0.1)
    y.__dlpack__()
    print(stream.query(), y.__dlpack_device__())
    """
    assert run_on("metax", tmp_path, script) == "True (22, 0)"


@pytest.mark.parametrize("backend", ["amd", "ascend", "thead"])
def test_declarations_are_checked_where_only_the_library_knows_the_parameters(backend, tmp_path):
    script = """
    for declared in ([], [rt.In], [rt.In, rt.InOut, "float64", "int32"]):
        with pytest.raises(rt.ArgumentTypeError, match="declare"):
            device.load(b"axpy").kernel("axpy", *declared)
    """
    run_on(backend, tmp_path, script)


def test_rocm_7_is_found_and_pytorchs_copy_comes_first(tmp_path):
    env = build(replace(INSTALLS["amd"], library="lib/libamdhip64.so.7"), tmp_path / "rocm")
    script = (
        "rt.device('amd'); print({row.split()[-1] for row in open('/proc/self/maps') if 'amdhip' in row})"
    )
    assert run_script(script, env=env) == str({f"{tmp_path}/rocm/lib/libamdhip64.so.7"})
    shutil.copytree(tmp_path / "rocm/lib", tmp_path / "site/torch/lib")
    bundled = run_script(script, env=env, path=[tmp_path / "site"])
    assert bundled == str({f"{tmp_path}/site/torch/lib/libamdhip64.so.7"})


def test_t_heads_libraries_may_lie_under_targets(tmp_path):
    env = build(INSTALLS["thead"], tmp_path)
    deep = "targets/x86_64-linux/lib"
    for short, long in (("CUDA_SDK/lib64", f"CUDA_SDK/{deep}"), ("lib", deep)):
        (tmp_path / long).parent.mkdir(parents=True)
        (tmp_path / short).rename(tmp_path / long)
    found = statuses(env | {"INFINIRT_NVIDIA_LIBRARY": f"{tmp_path}/CUDA_SDK/{deep}/libcuda.so.1"})
    assert found["thead"][0] == "ready"
    assert "look-alike" in found["nvidia"][1]
