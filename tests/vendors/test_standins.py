"""Each vendor's plugin against a stand-in for its library."""

from pathlib import Path

import pytest

from tests.support import ROOT, run_script
from tests.vendors.standins import INSTALLS, Install, build, cuda_driver
from tests.vendors.support import NO_GPU, assert_passes, capabilities, check, statuses

HYGON_CUDA = Install(
    "DTK_ROOT", "cuda/cuda-11/lib64/libcudart.so", "runtime", "PREFIX=cuda",
    cuda_driver("cuda/cuda-11/lib64/libcuda.so"), ("lib/libgalaxyhip.so",),
)  # fmt: skip
PROGRAM = """
import sys
device = rt.device(sys.argv[1])
stream, rows = device.stream(), device.asarray([[1, 2], [3, 4], [5, 6]], "uint8")
with stream.capture() as graph:
    stream.copy(rows[2], rows[1])
    stream.copy(rows[1], rows[0])
    stream.fill(rows[0], 9)
graph.launch(stream)
print(rows.numpy().tolist())
"""


def test_every_plugin_has_a_stand_in():
    assert {*INSTALLS, "nvidia", "transformers"} == {path.name for path in (ROOT / "plugins").iterdir()}


@pytest.mark.parametrize("backend", INSTALLS)
def test_passing_the_kit_turns_native_graphs_on(backend, tmp_path):
    env = build(INSTALLS[backend], tmp_path / "rôot dir")
    graph = capabilities(backend, env)["graph"]
    assert graph["level"] == "emulated"
    assert f"infinirt check {backend}" in graph["reason"]
    assert "kernels are untested" not in assert_passes(f"{backend}:1", env)
    found = capabilities(f"{backend}:1", env)
    assert found["graph"]["level"] == "native"
    assert not any(capability["verified"] for capability in found.values())


def test_a_check_lapses_when_the_library_changes(tmp_path):
    env = build(INSTALLS["metax"], tmp_path)
    assert_passes("metax", env)
    build(INSTALLS["metax"], tmp_path, "NEWER")
    assert capabilities("metax", env)["graph"]["level"] == "emulated"


@pytest.mark.parametrize(
    ("backend", "defines", "emulated"),
    [
        ("moore", "FIVE_ARGUMENTS NOT_READY=34", []),
        ("iluvatar", "NO_GRAPHS", ["graph"]),
        ("amd", "NO_HOST_FUNCTIONS NO_FILL", ["fill", "host_functions"]),
        ("ascend", "NO_HOST_FUNCTIONS", ["host_functions"]),
        ("ascend", "OLD_CANN", ["host_functions", "graph"]),
    ],
)
def test_what_a_library_lacks_is_emulated(backend, defines, emulated, tmp_path):
    env = build(INSTALLS[backend], tmp_path, defines)
    assert_passes(backend, env)
    found = {
        name: each["reason"]
        for name, each in capabilities(backend, env).items()
        if each["level"] == "emulated"
    }
    assert [name for name in found if name in ("fill", "host_functions", "graph")] == emulated
    assert all("the library has no" in found[name] for name in emulated)


def test_hygons_cuda_layer_serves_where_its_hip_is_absent(tmp_path):
    assert_passes("hygon", build(HYGON_CUDA, tmp_path))


@pytest.mark.parametrize("backend", ["metax", "ascend"])
def test_a_limit_on_graphs_is_a_typed_error(backend, tmp_path):
    env = build(INSTALLS[backend], tmp_path) | {"STANDIN_FAULT": "eight-graphs"}
    assert_passes(backend, env)
    script = f"""
    device, kept = rt.device({backend!r}), []
    stream = device.stream()
    try:
        while True:
            with stream.capture() as graph:
                stream.fill(device.alloc(8), 0)
            kept.append(graph.instantiate())
    except rt.ResourceLimitError:
        print(len(kept))
    """
    assert run_script(script, env=env) == "8"


def test_the_graph_cache_finds_a_limit_that_the_library_does_not_state(tmp_path):
    env = build(INSTALLS["ascend"], tmp_path) | {
        "STANDIN_FAULT": "eight-graphs",
        "INFINIRT_TRUST_GRAPHS": "ascend",
    }
    script = """
    device, calls = rt.device("ascend"), []
    @rt.graphed(buckets=range(1, 21), frozen=["calls"], strict=True)
    def copied(stream, x):
        calls.append(len(x))
        stream.copy(out := device.empty(x.shape, x.dtype), x)
        return out
    for rows in range(1, 21):
        assert copied(device.stream(), device.asarray(range(rows))).numpy().tolist() == list(range(rows))
    print(copied.stats().limit, copied.stats().evictions, len(calls))
    """
    assert run_script(script, env=env) == "8 12 20"


def test_the_local_rank_chooses_the_device(tmp_path):
    env = build(INSTALLS["amd"], tmp_path) | NO_GPU
    script = (
        "print(rt.device(), rt.device('amd'), rt.device('amd:0'), rt.runtime.get_device(), rt.devices()[0])"
    )
    for variable in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        assert run_script(script, env=env | {variable: "1"}) == "amd:1 amd:1 amd:0 1 amd:0"


@pytest.mark.parametrize(
    ("fault", "reason"), [("refuse-capture", "not supported"), ("hang-in-capture", "did not finish")]
)
def test_graphs_that_refuse_or_hang_stay_emulated(fault, reason, tmp_path):
    env = build(INSTALLS["iluvatar"], tmp_path) | {"STANDIN_FAULT": fault}
    expected = run_script(PROGRAM, "cpu")
    assert run_script(PROGRAM, "iluvatar", env=env) == expected
    done = check("iluvatar", env, "--timeout", "15")
    assert done.returncode == 1
    assert " failed" not in done.stdout.partition("Checking again with emulated graphs")[2].splitlines()[-2]
    graph = capabilities("iluvatar", env)["graph"]
    assert (graph["level"], reason in graph["reason"]) == ("emulated", True)
    assert run_script(PROGRAM, "iluvatar", env=env) == expected


@pytest.mark.parametrize(
    ("fault", "test"),
    [
        ("short-copy", "test_copies_move_exactly_their_bytes"),
        ("idle-event", "test_an_event_orders_two_streams"),
        ("empty-graph", "test_one_graph_replays"),
    ],
)
def test_the_kit_fails_a_broken_backend(fault, test, tmp_path):
    done = check("metax", build(INSTALLS["metax"], tmp_path) | {"STANDIN_FAULT": fault})
    assert done.returncode == 1
    assert any(line.startswith("FAILED") and test in line for line in done.stdout.splitlines())


def test_a_library_with_no_card_says_so(tmp_path):
    env = {"STANDIN_FAULT": "no-device"}
    for backend in ("ascend", "cambricon", "metax", "mars"):
        env |= build(INSTALLS[backend], tmp_path / backend)
    found = statuses(env)
    assert [found[backend][0] for backend in ("ascend", "cambricon", "metax", "mars")] == ["no-device"] * 4


def test_an_explicit_library_path_wins(tmp_path):
    env = {}
    for backend, install in INSTALLS.items():
        if backend != "thead":  # Its libcuda and Iluvatar's cannot share a process.
            build(install, tmp_path / backend)
            env[f"INFINIRT_{backend.upper()}_LIBRARY"] = f" {tmp_path / backend / install.library}\n"
    found = statuses(env)
    assert [backend for backend in INSTALLS if found[backend][0] != "ready"] == ["thead"]
    env = build(INSTALLS["metax"], tmp_path / "metax") | {"INFINIRT_METAX_LIBRARY": "/absent.so"}
    assert statuses(env)["metax"] == ["no-library", "not found: /absent.so"]


def test_two_vendors_and_the_cpu_work_together_and_do_not_mix(tmp_path):
    env = build(INSTALLS["ascend"], tmp_path / "a") | build(INSTALLS["metax"], tmp_path / "b")
    script = """
    import itertools, pytest
    devices = [rt.device(name) for name in ("ascend", "metax:0", "metax:1", "cpu")]
    tensors = [device.asarray([number]) for number, device in enumerate(devices)]
    for device, tensor in itertools.product(devices, tensors):
        if tensor.device is not device:
            with pytest.raises(rt.DeviceMismatchError):
                device.stream().fill(tensor, 0)
            with pytest.raises(rt.DeviceMismatchError):
                device.stream().wait(tensor.device.stream().record())
    print([int(tensor.numpy()[0]) for tensor in tensors])
    """
    assert run_script(script, env=env) == "[0, 1, 2, 3]"


def test_cuda_like_vendors_are_short_data():
    for backend in INSTALLS.keys() - {"ascend", "cambricon"}:
        sources = list(Path(ROOT, "plugins", backend, f"infinirt_{backend}").glob("*.py"))
        assert 0 < sum(len(path.read_text().splitlines()) for path in sources) <= 100
