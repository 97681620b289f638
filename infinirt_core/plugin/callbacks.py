"""How infinirt's code and its plugins call the program's."""

from collections.abc import Callable
from typing import Any


def call_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`. A graphed call follows what that reads, as it does not for ours."""
    return function(*args, **kwargs)


def pass_on(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `call_back`, for the original of a stand-in named `call`. It is followed only if the caller was."""
    return function(*args, **kwargs)


def call_extension(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `call_back`, for what may be native code that queues work of its own, on any stream."""
    return call_back(function, *args, **kwargs)
