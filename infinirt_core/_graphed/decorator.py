"""The `graphed` decorator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, overload

from infinirt_core._graphed.function import Graphed


@overload
def graphed(function: Callable[..., Any], **options: Any) -> Graphed: ...
@overload
def graphed(**options: Any) -> Callable[[Callable[..., Any]], Graphed]: ...
def graphed(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Return `function` as a `Graphed`, whose calls replay graphs of it. That describes the `options`.

    With no `function`, it returns a decorator.
    """
    return partial(Graphed, **options) if function is None else Graphed(function, **options)
