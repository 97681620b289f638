import gc

import pytest

pytest.importorskip("transformers")

from tests.pytorch.conftest import cuda, place, without_gradients  # noqa: F401


@pytest.fixture(autouse=True)
def without_collections():
    """A collection can release a live model's graphs. They are captured again, which upsets the counts."""
    gc.disable()
    yield
    gc.enable()
