"""Python functions that run in stream order."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import TYPE_CHECKING

from infinirt_core.device.driver import Driver
from infinirt_core.device.resource import Resource
from infinirt_core.device.work import Work
from infinirt_core.plugin.errors import HostFunctionError
from infinirt_core.plugin.ops import HostOp

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

_EXIT_PATIENCE_SECONDS = 0.25

_exiting = cython.declare(cython.bint, False)
_running = cython.declare(cython.int, 0)


class HostCall(Resource):
    def __init__(self, driver: Driver, function: Callable[..., object], args: tuple[object, ...]) -> None:
        self.driver = driver
        self.function = function
        self.args = args
        self.owner = cython.cast(cython.p_void, driver)  # The garbage collector may clear `driver` first.
        driver.host_functions += 1

    def __dealloc__(self) -> None:
        if self.owner != cython.NULL:
            cython.cast(Driver, self.owner).host_functions -= 1

    def run(self) -> None:
        global _running
        _running += 1
        thread = threading.get_ident()
        self.driver.host_threads.add(thread)
        try:
            self.function(*self.args)
        except BaseException as cause:
            failure = HostFunctionError(f"the host function {name_of(self.function)} raised {cause!r}")
            failure.__cause__ = cause
            self.driver.defer(failure)
        finally:
            self.driver.host_threads.discard(thread)
            _running -= 1


def host_work(driver: Driver, function: Callable[..., object], args: tuple[object, ...]) -> Work:
    if not driver.is_preloaded:
        driver.call("preload")
        driver.is_preloaded = True
    call = HostCall(driver, function, args)
    op = HostOp(cython.cast(cython.size_t, _trampoline), id(call))
    return Work(op, name_of(function), "it is a host function", resources=[call])


def has_host_functions(driver: Driver) -> bool:
    """Whether any is queued, or in a graph."""
    return driver.host_functions > 0


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _trampoline(call: cython.p_void) -> cython.void:
    # Taking the GIL during finalisation would stop the backend's thread for good.
    if not _exiting:
        with cython.gil:
            cython.cast(HostCall, call).run()


@atexit.register
def _skip_later_calls() -> None:
    """A function that is still running when Python goes down would take the backend's thread with it."""
    global _exiting
    _exiting = True
    deadline = monotonic() + _EXIT_PATIENCE_SECONDS
    while _running and monotonic() < deadline:
        sleep(0.001)
