"""Triton's PTX is launched and optimised as ours, and runs on the CPU."""

import numpy as np
import pytest

import infinirt_core as rt


@pytest.mark.parametrize("name", ["softmax", "tally"])
def test_tritons_kernels_give_tritons_results(gpu, device, stream, name):
    pytest.importorskip("triton")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    from tests.nvidia import triton_kernel

    values = torch.randn(8, 1000, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    expected = torch.zeros_like(values)
    compiled = getattr(triton_kernel, name)[(8,)](values, expected, 1000, 2.0, BLOCK=1024)
    kernel = device.load(compiled.asm["ptx"]).kernel(name)
    x, ys = device.asarray(values.cpu().numpy()), [device.zeros((8, 1000)) for _ in range(4)]
    scratch = [None] * (len(kernel.params) - 4)
    with stream.capture() as graph:
        for y in ys:
            stream.launch(
                kernel, 8, kernel.max_threads, x, y, 1000, 2.0, *scratch, shared=compiled.metadata.shared
            )
    graph.launch(stream)
    assert kernel.params[:4] == (rt.In, rt.Out if name == "softmax" else rt.InOut, "int32", "float32")
    assert "the longest chain has 1 of the 4" in graph.explain()
    assert np.allclose(ys[3].numpy(), expected.cpu().numpy(), 0 if device is gpu else 1e-5, 0)
    outcome = "may fuse its multiplications" if name == "softmax" else "4 launches became 1"
    assert device is not gpu or outcome in graph.explain()
