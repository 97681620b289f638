"""Triton's kernels on the CPU against its interpreter, and their launch on a GPU against Triton's own."""

import tempfile
from functools import partial

import torch

import infinirt_core as rt
from tests.benchmarks.harness import OURS, Result, race, repeated
from tests.support import run_script
from tests.triton.kernels import NAMES, add, problem

SCALE, BATCH = 24, 200
INTERPRETING = """
    import sys, torch
    from tests.benchmarks.harness import race
    from tests.triton.kernels import problem
    function, grid, args, constants, out = problem(sys.argv[1], "cpu", int(sys.argv[2]))
    print(race({"": lambda: function[grid](*args, **constants)}, 3)[""])
    torch.save(out, sys.argv[3])
"""


def on_the_cpu(name):
    """Triton chooses its interpreter when it is imported, so that has a process of its own."""
    function, grid, args, constants, out = problem(name, "cpu", SCALE)
    launch = partial(rt.device("cpu").triton(function)[grid], *args, **constants)
    with tempfile.NamedTemporaryFile() as file:
        env = {"TRITON_INTERPRET": "1", "PYTHONWARNINGS": "ignore"}
        theirs = float(run_script(INTERPRETING, name, SCALE, file.name, env=env))
        launch()
        torch.testing.assert_close(out, torch.load(file.name), rtol=2e-3, atol=2e-3)
    yield Result(
        f"Triton's {name} on the CPU", race({OURS: launch}, 21)[OURS], {"its interpreter": theirs}, 100
    )


def launches():
    gpu, theirs = rt.device("nvidia"), torch.ones(2, 1024, device="cuda")
    ours = gpu.asarray(theirs.cpu())
    names = {
        "add": add,
        "kernel": gpu.triton(add),
        "x": theirs[0],
        "y": theirs[1],
        "a": ours[0],
        "b": ours[1],
    }
    statements = {
        "Triton": "add[(1,)](x, x, y, 1024, BLOCK=1024)",
        "PyTorch's": "kernel[(1,)](x, x, y, 1024, BLOCK=1024)",
        "our": "kernel[(1,)](a, a, b, 1024, BLOCK=1024)",
    }
    contenders = {name: repeated(statement, names, BATCH) for name, statement in statements.items()}
    for name, out in (("PyTorch's", theirs[1]), ("our", torch.from_dlpack(ours[1]))):
        contenders[name]()
        gpu.synchronize()
        assert (out == 2).all()
    times = race(contenders, 51, BATCH, torch.cuda.synchronize)
    for name in ("our", "PyTorch's"):
        yield Result(f"Triton launch on the GPU, {name} tensors", times[name], {"Triton": times["Triton"]})


WORKLOADS = {**{name: partial(on_the_cpu, name) for name in NAMES}, "nvidia launches": launches}
