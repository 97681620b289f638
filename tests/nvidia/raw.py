"""What a library does that calls the driver itself."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

from infinirt_nvidia import abi

from infinirt_core.conformance.fixtures import AXPY_SOURCE
from tests.support import compiled_for

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def new_stream(cuda, flags=abi.CU_STREAM_NON_BLOCKING):
    return cuda.get("cuStreamCreate", flags)


def axpy_ptx(version="7.0", target=75):
    """It uses nothing that its version and its target would change."""
    body = compiled_for(75, AXPY_SOURCE)["PTX"].partition(b".address_size")[1:]
    return f".version {version}\n.target sm_{target}\n".encode() + b"".join(body)


def load_axpy(cuda):
    return cuda.get("cuModuleGetFunction", cuda.get("cuModuleLoadData", axpy_ptx()), b"axpy")


def launch_axpy(cuda, function, stream, x, y, factor, count):
    """Return the status. `x` and `y` are addresses."""
    values = ctypes.c_uint64(x), ctypes.c_uint64(y), ctypes.c_float(factor), ctypes.c_int(count)
    params = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    return cuda.status("cuLaunchKernel", function, 1, 1, 1, count, 1, 1, 0, stream, params, None)


def handles(*values):
    return (ctypes.c_uint64 * len(values))(*values)


@contextmanager
def capturing(cuda, stream, mode=RELAXED):
    """Afterwards, what it yields has the `graph` and the `status` with which the capture ended."""
    ended, graph = SimpleNamespace(), ctypes.c_uint64()
    cuda.call("cuStreamBeginCapture_v2", stream, mode)
    try:
        yield ended
    finally:
        ended.status = cuda.status("cuStreamEndCapture", stream, ctypes.byref(graph))
        ended.graph = graph.value
