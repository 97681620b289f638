"""How infinirt's code and its plugins call the program's, and get between its calls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
# The stand-in for each attribute, once for each of its users.
_stand_ins: dict[tuple[Any, str], list[Any]] = {}
# What each stand-in has replaced, by its id.
originals: dict[int, Any] = {}


def call_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`. A graphed call follows what that reads, as it does not for ours."""
    return function(*args, **kwargs)


def call_extension(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `call_back`, for what may be native code that queues work of its own, on any stream."""
    return call_back(function, *args, **kwargs)


@contextmanager
def replacing(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace a function by `wrap(original)`, until the last thread that wants that has finished.

    Graphed calls do not count it as a change.
    """
    with _lock:
        uses = _stand_ins.setdefault((owner, name), [])
        uses.append(uses[0] if uses else wrap(getattr(owner, name)))
        if len(uses) == 1:
            originals[id(uses[0])] = getattr(owner, name)
            setattr(owner, name, uses[0])
    try:
        yield
    finally:
        with _lock:
            stand_in = uses.pop()
            if not uses:
                setattr(owner, name, originals[id(stand_in)])
                del originals[id(stand_in)]
