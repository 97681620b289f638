"""How infinirt's code and its plugins call the program's."""

from collections.abc import Callable
from typing import Any


def call_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`. A graphed call follows what that reads, as it does not for ours."""
    return function(*args, **kwargs)
