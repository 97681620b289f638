import gc
import os
import sys

import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import QUICK_VARIABLE, axpy, kit_image, other, stream  # noqa: F401
from tests.graph.graphed_choices import choose_untimed
from tests.vendors.standins.nvidia import MACHINE_VARIABLE


def pytest_configure(config):
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns without it.
    # Every core has a worker, so OpenMP's threads would spin while they wait for each other.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    config.addinivalue_line("markers", "gpu: it runs on an NVIDIA GPU, as its fixtures show")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or params.get("device") == "nvidia":
            item.add_marker("gpu")


def pytest_collection_finish():
    """Each full collection would otherwise walk the million objects that PyTorch's import leaves."""
    if "torch" in sys.modules:
        gc.collect()
        gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is left uncollected at exit.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["INFINIRT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def quick_kit():
    """The kit runs many times, so its 4 GiB copy is left to `./run release-check`."""
    os.environ[QUICK_VARIABLE] = "1"


@pytest.fixture(autouse=True)
def untimed_choices(request, monkeypatch):
    """Graphed functions capture at once and never race, so that counts do not depend on a clock."""
    if "timed_choices" not in request.fixturenames:
        choose_untimed(monkeypatch)


@pytest.fixture
def timed_choices():
    """Leaves them as users have them."""


def open_or_skip(name):
    try:
        return rt.device(name)
    except rt.DeviceNotFoundError as error:
        if MACHINE_VARIABLE in os.environ:
            raise
        pytest.skip(f"no GPU: {error}")


@pytest.fixture(params=["cpu", "nvidia"], scope="session")
def device(request):
    return open_or_skip(request.param)


@pytest.fixture(scope="session")
def cpu():
    return rt.device("cpu")


@pytest.fixture(scope="session")
def gpu():
    return open_or_skip("nvidia")
