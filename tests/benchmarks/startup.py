"""Fresh processes, each timing itself."""

from importlib.util import find_spec
from statistics import median

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_SOURCE
from tests.benchmarks.harness import OURS, Result
from tests.support import run_python

FIRST_REPLAY = {
    OURS: """
import numpy as np, infinirt_core as rt
device = rt.device()
axpy, stream = device.compile(SOURCE).kernel("axpy", rt.In, rt.InOut, "float32", "int32"), device.stream()
x, y = device.asarray(np.ones(256, "float32")), device.zeros(256)
with stream.capture() as graph:
    stream.launch(axpy, 1, 256, x, y, 2.0, 256)
graph.launch(stream)
assert y.numpy()[0] == 2""",
    "CuPy": """
import numpy as np, cupy
axpy, stream = cupy.RawKernel(SOURCE, "axpy"), cupy.cuda.Stream(non_blocking=True)
axpy.compile()
with stream:
    x, y = cupy.asarray(np.ones(256, "float32")), cupy.zeros(256, "float32")
    stream.begin_capture()
    axpy((1,), (256,), (x, y, np.float32(2), np.int32(256)))
    stream.end_capture().launch(stream)
    assert y.get()[0] == 2""",
    "cuda.core": """
import numpy as np
from cuda import core
device = core.Device(0)
device.set_current()
axpy, stream = core.ObjectCode.from_cubin(CUBIN).get_kernel("axpy"), device.create_stream()
pinned = core.LegacyPinnedMemoryResource().allocate(2048, stream=stream)
values = np.from_dlpack(pinned).view("float32")
values[:256], values[256:] = 1, 0
builder = device.create_graph_builder().begin_building()
core.launch(builder, core.LaunchConfig(grid=1, block=256), axpy, values.ctypes.data, values[256:].ctypes.data, np.float32(2), np.int32(256))
builder.end_building().complete().launch(stream)
stream.sync()
assert values[256] == 2""",
}


def times(scripts, rounds, setup=""):
    """The median microseconds of each script, after a run that fills the caches."""
    found = {name: [] for name in scripts}
    for _ in range(rounds + 1):
        for name, script in scripts.items():
            before, _, timed = script.rpartition(" | ")
            timing = f"{setup}\n{before}\nfrom time import perf_counter as now\nstart = now()\n{timed}\nprint(now() - start)"
            done = run_python("-c", timing, env={"PYTHONDONTWRITEBYTECODE": ""})
            assert done.returncode == 0, done.stderr
            found[name].append(float(done.stdout) * 1e6)
    return {name: median(values[1:]) for name, values in found.items()}


def run():
    device = rt.device()
    if find_spec("cuda.core"):
        found = times({OURS: "import infinirt_core", "cuda.core": "import cuda.core"}, 5)
        yield Result("import", found.pop(OURS), found, 5)
    if device.type == "cpu":
        found = times({OURS: "import infinirt_core | infinirt_core.device()"}, 9)
        yield Result(f"rt.device() among {len(rt.plugins())} plugins", found[OURS], {})
    elif device.type == "nvidia":
        found = times(
            FIRST_REPLAY, 3, f"SOURCE, CUBIN = {AXPY_SOURCE!r}, {device.compile(AXPY_SOURCE).image!r}"
        )
        yield Result("import to first replay", found.pop(OURS), found)


WORKLOADS = {"fresh processes": run}
