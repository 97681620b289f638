"""Calls from infinirt and its plugins into the program's code, which guards must cover."""

from collections.abc import Callable
from typing import Any


def call_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`, and have a graphed call guard on what that reads."""
    return function(*args, **kwargs)


def pass_on(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `call_back`, from a wrapper named `call` to the original. It is watched only if the caller was."""
    return function(*args, **kwargs)


def call_extension(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `call_back`, for a function that may be native code which queues work on any stream."""
    return call_back(function, *args, **kwargs)
