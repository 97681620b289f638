import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def cuda(gpu):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def place(request, monkeypatch):
    """Where tensors go. The CPU stands in for a GPU."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    from tests.pytorch import emulation

    emulation.install(monkeypatch)
    return "cpu"
