"""Python functions that run in stream order."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable

import cython

from infinirt_core.device.driver import Driver
from infinirt_core.device.resource import Resource
from infinirt_core.device.work import Work
from infinirt_core.plugin.errors import HostFunctionError
from infinirt_core.plugin.ops import HostOp

_exiting = cython.declare(cython.bint, False)


class HostCall(Resource):
    def __init__(self, driver: Driver, function: Callable[..., object], args: tuple[object, ...]) -> None:
        self.driver = driver
        self.function = function
        self.args = args

    def run(self) -> None:
        thread = threading.get_ident()
        self.driver.host_threads.add(thread)
        try:
            self.function(*self.args)
        except BaseException as cause:
            failure = HostFunctionError(f"the host function {_name(self.function)} raised {cause!r}")
            failure.__cause__ = cause
            self.driver.defer(failure)
        finally:
            self.driver.host_threads.discard(thread)


def host_work(driver: Driver, function: Callable[..., object], args: tuple[object, ...]) -> Work:
    call = HostCall(driver, function, args)
    op = HostOp(cython.cast(cython.size_t, _trampoline), id(call))
    return Work(op, _name(function), "it is a host function", resources=[call])


def _name(function: object) -> str:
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
    global _exiting
    _exiting = True
