import pytest

from tests.conftest import open_or_skip
from tests.graph.every_pass import NAME, every_pass_device


@pytest.fixture(params=["cpu", NAME, "nvidia"], scope="session")
def device(request):
    return every_pass_device() if request.param == NAME else open_or_skip(request.param)
