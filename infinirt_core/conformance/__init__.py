"""The tests that every plugin must pass. `infinirt check` runs them, and so can a plugin's own suite:

from infinirt_core.conformance.suite import *

@pytest.fixture
def device():
    return infinirt_core.device("mine")
"""

import pytest

pytest.register_assert_rewrite(__name__)
