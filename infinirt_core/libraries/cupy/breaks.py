"""CuPy refuses to capture cuBLAS, cuSPARSE and cuRAND, so their calls become eager functions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import cupy

from infinirt_core import eager
from infinirt_core.plugin.patching import replacing

_SPARSE_PRODUCTS = "spmv", "spmm", "csrmv", "csrmm", "csrmm2"


def _always(*args: Any) -> bool:
    return True


def _uses_blas(*args: Any) -> bool:
    """Whether a product calls cuBLAS. CuPy has its own kernels for integers and for scalar results."""
    first, second = (*args, None)[:2]
    if not (isinstance(first, cupy.ndarray) and isinstance(second, cupy.ndarray)):
        return False
    is_real = not {first.dtype.kind, second.dtype.kind}.isdisjoint("fc")
    return is_real and min(first.ndim, second.ndim) > 0 and first.ndim + second.ndim > 2


def _breaking(name: str, is_refused: Callable[..., bool], original: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"CuPy's {name}"
    marked = eager(call)
    return lambda *args, **kwargs: (marked if is_refused(*args) else original)(*args, **kwargs)


def is_break(function: object) -> bool:
    """Whether a function is one of these wrappers, whose result's layout follows from its arguments'."""
    return getattr(function, "__module__", None) == __name__


@contextmanager
def breaking_at_libraries() -> Iterator[None]:
    state, sparse = cupy.random.RandomState, sys.modules.get("cupyx.cusparse")
    draws = [name for name in vars(state) if name[0] != "_" and name != "seed"]
    with ExitStack() as stack:
        for owner, names, is_refused in (
            (cupy.ndarray, ("__matmul__", "dot"), _uses_blas),
            (cupy._core, ("matmul", "tensordot_core"), _uses_blas),
            (sparse, [each for each in _SPARSE_PRODUCTS if hasattr(sparse, each)], _always),
            (state, draws, _always),
        ):
            for name in names:
                stack.enter_context(replacing(owner, name, partial(_breaking, name, is_refused)))
        yield
