"""The tests that every plugin must pass. `infinirt check` runs them, and so can a plugin's own suite:

from infinirt_core.conformance.suite import *

@pytest.fixture
def device():
    return infinirt_core.device("mine")
"""

from pkgutil import iter_modules

import pytest

pytest.register_assert_rewrite(*[module.name for module in iter_modules(__path__, f"{__name__}.")])
