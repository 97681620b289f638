"""Eager segments and conditionals: what they do on a stream, and what a capture records of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core.device.checks import wrong_type
from infinirt_core.device.graph_param import Param, filled_in
from infinirt_core.device.host_call import name_of
from infinirt_core.device.memory import Region
from infinirt_core.device.work import EagerOp, Work
from infinirt_core.plugin.errors import ArgumentError

if TYPE_CHECKING:
    from infinirt_core.device.stream import Stream


def eager_work(label: str, call: Callable[..., object], args: tuple[Any, ...]) -> Work:
    """A node for which each replay runs `call(stream, *args)`, with values in place of any `Param`."""

    def again(stream: Stream, values: Any) -> None:
        call(stream, *filled_in(args, values))

    params = {place: each.name for place, each in enumerate(args) if isinstance(each, Param)}
    work = Work(EagerOp(), label, "it is an eager segment", again=again, params=params)
    for region in args:
        if isinstance(region, Region):
            work.keep(region._memory)
    return work


def eager(stream: Stream, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    queue = stream._use()
    queue.admit("an eager segment")
    if not callable(function):
        wrong_type(function, "an eager segment", "callable")
    if queue.recorder is not None:
        queue.submit(eager_work(name_of(function), lambda on, *given: on.eager(function, *given), args))
        return
    for each in args:
        if isinstance(each, Param):
            raise each.outside_a_capture()
    function(stream, *args)


def conditional(stream: Stream, flag: Region, body: Callable[[Stream], object], loops: bool) -> None:
    queue = stream._use()
    queue.admit("a conditional")
    if not isinstance(flag, Region):
        wrong_type(flag, "flag", "a TensorView")
    if not callable(body):
        wrong_type(body, "body", "callable")
    flag._admit(queue.driver, False)
    dtype = flag._dtype
    if dtype is None or "float" in dtype or flag.nbytes != dtype.itemsize:
        raise ArgumentError(f"flag must be a tensor of one integer or bool, not {flag!r}")
    if queue.recorder is not None:
        queue.recorder.add_conditional(queue, flag, body, loops)
        return
    seen = stream.device.alloc_host(flag.nbytes)
    while True:
        stream.copy(seen, flag)
        stream.synchronize()
        if not any(seen._bytes()):
            return
        body(stream)
        if not loops:
            return
