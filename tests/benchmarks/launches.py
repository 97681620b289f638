"""The host's cost of a launch, by the kind of its arguments. The operations suite runs these."""

import ctypes
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec

import numpy as np

import infinirt_core as rt
from infinirt_core.runtime import launch_kernel
from tests.benchmarks.harness import Result, handle_of, race, repeated

BATCH, ROUNDS, N = 200, 31, 256
SOURCE = """
struct Terms { double first, second; };
extern "C" __global__ void add(const float* x, float* y, const float* bias, int step) {
    y[threadIdx.x] += x[threadIdx.x * step] + (bias ? bias[threadIdx.x] : 0);
}
extern "C" __global__ void add_terms(Terms terms, float* y) { y[threadIdx.x] += terms.first + terms.second; }"""
TERMS = np.array((0.25, 0.75), [("first", "float64"), ("second", "float64")])[()]
# The kernel, our arguments, and the peers', which are addresses. Each launch adds 1 to `y`.
KINDS = {
    "declared": ("declared", "x, y, bias, 1", "x, y, bias, one"),
    "undeclared": ("add", "x, y, bias, 1", "x, y, bias, one"),
    "with None": ("add", "x, y, None, 1", "x, y, 0, one"),
    "with a strided view": ("add", "strided(every_other), y, bias, 2", "x, y, bias, two"),
    "with a struct": ("add_terms", "terms, y", "terms, y"),
    "with PyTorch's tensors": (
        "add",
        "torch_x, torch_y, torch_bias, 1",
        "torch_x.data_ptr(), torch_y.data_ptr(), torch_bias.data_ptr(), one",
    ),
    "with views of PyTorch's tensors": (
        "add",
        "from_torch_x, from_torch_y, from_torch_bias, 1",
        "x, y, bias, one",
    ),
}


def ours(device):
    module, x = device.compile(SOURCE), device.full(2 * N, 1)
    return {
        "module": module,
        "stream": device.stream(),
        "launch_kernel": launch_kernel,
        "strided": rt.strided,
        "declared": module.kernel("add", rt.In, rt.InOut, rt.In, "int32"),
        "add": module.kernel("add"),
        "add_terms": module.kernel("add_terms"),
        "x": x,
        "every_other": x[::2],
        "y": device.zeros(N),
        "bias": device.zeros(N),
        "terms": TERMS,
    }


def peers(mine, kernel, arguments):
    """cuda.core, which takes no struct, and the bare driver call, if the arguments can be packed ahead."""
    core, driver = import_module("cuda.core"), import_module("cuda.bindings.driver")
    (device := core.Device(0)).set_current()
    symbol, handle = kernel.replace("declared", "add"), handle_of(mine["stream"])
    names = mine | {name: mine[name].ptr for name in ("x", "y", "bias")}
    names |= {"one": np.int32(1), "two": np.int32(2), "device": device}
    found = {}
    if "terms" not in arguments:
        own = {
            "launch": core.launch,
            "stream": core.Stream.from_handle(handle),
            "config": core.LaunchConfig(grid=1, block=N),
            "kernel": core.ObjectCode.from_cubin(mine["module"].image).get_kernel(symbol),
        }
        found["cuda.core"] = repeated(f"launch(stream, config, kernel, {arguments})", names | own, BATCH)
    if "data_ptr" not in arguments:
        values = [np.array(each) for each in eval(arguments, dict(names))]
        pointers = (ctypes.c_uint64 * len(values))(*(each.ctypes.data for each in values))
        module = driver.cuModuleLoadData(mine["module"].image)[1]
        own = {
            "launch": driver.cuLaunchKernel,
            "stream": driver.CUstream(handle),
            "kernel": driver.cuModuleGetFunction(module, symbol.encode())[1],
            "params": ctypes.addressof(pointers),
            "kept": (values, pointers),
        }
        statement = f"launch(kernel, 1, 1, 1, {N}, 1, 1, 0, stream, params, 0)"
        found["cuda-bindings"] = repeated(statement, own, BATCH)
    return found


@contextmanager
def with_torch(device, mine):
    """Give PyTorch the same memory, and on a GPU, our stream."""
    torch = import_module("torch")
    is_cpu = device.type == "cpu"
    with nullcontext() if is_cpu else torch.cuda.stream(torch.cuda.ExternalStream(mine["stream"].handle)):
        for name in ("x", "y", "bias"):
            mine[f"torch_{name}"] = tensor = torch.from_dlpack(mine[name])
            mine[f"from_torch_{name}"] = rt.from_dlpack(tensor)
        yield


def launches(device):
    mine = ours(device)
    for kind, (kernel, arguments, theirs) in KINDS.items():
        if "torch" in arguments and not find_spec("torch"):
            continue
        with with_torch(device, mine) if "torch" in arguments else nullcontext():
            ways = {
                "": repeated(f"stream.launch({kernel}, 1, {N}, {arguments})", mine, BATCH),
                ", flat": repeated(f"launch_kernel({kernel}, 1, {N}, ({arguments}), 0, stream)", mine, BATCH),
            }
            others = {} if device.type == "cpu" else peers(mine, kernel, theirs)
            for name, function in (ways | others).items():
                before = mine["y"].numpy()
                function()
                device.synchronize()
                assert (mine["y"].numpy() == before + BATCH).all(), (kind, name)
            times = race(ways | others, ROUNDS, BATCH, device.synchronize)
        for way in ways:
            against = {name: times[name] for name in others}
            yield Result(f"{device.type} launch, {kind}{way}", times[way], against)
