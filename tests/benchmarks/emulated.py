"""Emulated replay against the same calls made eagerly, on a real GPU."""

import tempfile
from pathlib import Path

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.benchmarks.harness import Result, race
from tests.support import install_plugin, run_script

N = 1024


def measure(image):
    """Run in a process of its own, on NVIDIA's libcudart as a vendor whose graphs are not yet trusted."""
    device = rt.device("cudart")
    assert device.capabilities["graph"].level == "emulated"
    axpy, stream = device.load(Path(image)).kernel("axpy", *AXPY_PARAMS), device.stream()
    x, y, z = device.asarray(np.ones(N, "float32")), device.zeros(N), device.zeros(N)

    def step():
        for _ in range(40):
            stream.launch(axpy, 4, 256, x, y, 1.0, N)
            stream.copy(z, y)
            stream.fill(y, 0)

    with stream.capture() as graph:
        step()
    graph.launch(stream)
    assert (z.numpy() == 1).all()
    print(*race({"replay": lambda: graph.launch(stream), "eager": step}, 201, 1, device.synchronize).values())


def run():
    from cuda import pathfinder

    with tempfile.TemporaryDirectory() as folder:
        install_plugin(Path(folder), "cudart", "from tests.vendors.cudart import plugin", attribute="plugin")
        Path(folder, "axpy").write_bytes(rt.device("nvidia").compile(AXPY_SOURCE).image)
        env = {
            "INFINIRT_CUDART_LIBRARY": pathfinder.load_nvidia_dynamic_lib("cudart").abs_path,
            "INFINIRT_CACHE_DIR": folder,
        }
        script = f"from tests.benchmarks.emulated import measure; measure({folder + '/axpy'!r})"
        replay, eager = map(float, run_script(script, env=env, path=[folder]).split())
    yield Result("emulated replay of 120 calls", replay, {}, others={"our eager calls": eager})


WORKLOADS = {"replay": run}
