"""Gives a graph its own cuFFT plans. CuPy's cache would drop a plan's memory, or lend it to plain calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cupy.fft import _fft

from infinirt_core.plugin.patching import replacing


class Plans(dict[object, Any]):
    """A capture's cache, which takes each plan out of the thread's."""

    def __init__(self) -> None:
        self._source = _fft.get_plan_cache()

    def get(self, key: object, default: object = None) -> Any:
        if key not in self and (plan := self._source.get(key)) is not None:
            self[key] = plan
            del self._source[key]
        return super().get(key, default)

    def work_areas(self) -> set[int]:
        return {each.work_area.ptr for each in self.values() if hasattr(each.work_area, "ptr")}


_capturing = threading.local()


@contextmanager
def taking_plans() -> Iterator[Plans]:
    def wrap(get_cache: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: _capturing.plans if hasattr(_capturing, "plans") else get_cache()

    plans = _capturing.plans = Plans()
    try:
        with replacing(_fft, "get_plan_cache", wrap):
            yield plans
    finally:
        del _capturing.plans
