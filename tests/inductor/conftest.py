import pytest

from tests.pytorch.conftest import cuda, without_gradients  # noqa: F401

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def without_inductors_cache():
    """A cached graph would skip our passes."""
    from torch._inductor import config

    with config.patch(fx_graph_cache=False):
        yield


@pytest.fixture(params=["cpu", "cuda"])
def compiler(request, monkeypatch):
    from tests.inductor.support import Compiler

    return Compiler(request.getfixturevalue("cuda") if request.param == "cuda" else "cpu", monkeypatch)


@pytest.fixture
def noise(compiler):
    """Makes a random tensor, of about unit size unless it has a `scale`."""
    import torch

    def make(*shape, scale=1.0, dtype=torch.bfloat16):
        return (torch.randn(shape) * scale).to(compiler.place, dtype)

    return make
