import pytest

pytest.importorskip("transformers")

from tests.pytorch.conftest import cuda, place, without_gradients  # noqa: F401
