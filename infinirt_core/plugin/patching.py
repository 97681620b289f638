# cython: annotation_typing=False, binding=True
"""Temporarily wraps another library's functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# The stand-in for each attribute, once for each of its users.
_stand_ins: dict[tuple[int, str], list[Any]] = {}
# What each stand-in has replaced, by its id.
originals: dict[int, Any] = {}


@contextmanager
def replacing(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace `owner.name` by `wrap(original)`, until the last thread has left this block.

    Guards do not count the replacement as a change.
    """
    current = getattr(owner, name)
    original = originals.get(id(current), current)
    stand_in, uses = wrap(original), _stand_ins.setdefault((id(owner), name), [])
    if not uses:
        originals[id(stand_in)] = original
        setattr(owner, name, stand_in)
    uses.append(uses[0] if uses else stand_in)
    try:
        yield
    finally:
        stand_in = uses.pop()
        if not uses:
            setattr(owner, name, originals.pop(id(stand_in)))
