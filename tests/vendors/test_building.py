"""Graphs that the shared CUDA-like layer builds. The stand-in runs unordered nodes backwards."""

import pytest

from tests.support import run_script
from tests.vendors.standins import INSTALLS, build, with_compiler

TRUSTED = {"INFINIRT_TRUST_GRAPHS": "amd"}
COPIES = """
    import numpy as np
    device, data = rt.device("amd"), np.random.default_rng(0).integers(1, 256, (24, 203), "uint8")
    stream, source, target = device.stream(), device.asarray(data), device.zeros(data.shape, "uint8")
    with stream.capture() as graph:
        for row in range(24):
            stream.copy(target[row], source[23 - row])
        stream.fill(source, 0)
        {more}
    executable = graph.instantiate()
    executable.launch(stream)
    assert (target.numpy() == data[::-1]).all() and not source.numpy().any()
    print(executable.explain())
"""


@pytest.mark.parametrize(("install", "steps"), [(with_compiler("amd"), 2), (INSTALLS["amd"], 25)])
def test_copies_are_fused_with_a_compiler_and_branch_without(install, steps, tmp_path):
    explained = run_script(COPIES.format(more=""), env=build(install, tmp_path) | TRUSTED)
    assert f"25 nodes on amd:0, optimised to {steps} steps" in explained


@pytest.mark.parametrize(("fault", "call"), [("no-host-nodes", "HostNode"), ("no-edges", "Dependencies")])
def test_a_declined_graph_is_emulated_and_says_why(fault, call, tmp_path):
    env = build(INSTALLS["amd"], tmp_path) | TRUSTED | {"STANDIN_FAULT": fault}
    explained = run_script(COPIES.format(more="stream.call(int)"), env=env)
    assert f"call by call: amd:0 declined it: hipGraphAdd{call} failed" in explained
