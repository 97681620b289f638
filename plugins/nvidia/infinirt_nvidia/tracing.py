"""Has CUPTI report the driver's calls, whichever library makes them."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from infinirt_core.plugin import CallRole, TracedCall, Tracing
from infinirt_core.plugin.errors import LibraryNotFoundError, UnsupportedError
from infinirt_core.plugin.library import Library, Search, open_library
from infinirt_nvidia.driver import Gpu

_DRIVER_DOMAIN, _MOST_CALLS = 1, 2048
_ANOTHER_SUBSCRIBER = 39
# A process can have only one CUPTI, so one that is loaded comes first.
_SEARCH = Search(
    ["libcupti.so.13", "libcupti.so.12"],
    variables=["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"],
    roots=["/usr/local/cuda"],
    folders=["lib64", "lib", "extras/CUPTI/lib64"],
    bundled_in=["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"],
)
# The first pattern that matches a call's name gives the fields of its `TracedCall`.
_CALLS: tuple[tuple[str, CallRole, int, bool], ...] = (
    ("LaunchKernelEx", CallRole.LAUNCH, 4, True),
    ("Launch(Cooperative)?Kernel", CallRole.LAUNCH, 5, False),
    ("EventRecord(WithFlags)?", CallRole.RECORD, 1, False),
    ("StreamWaitEvent", CallRole.WAIT, 0, False),
    (r"LaunchHostFunc|Stream(AddCallback|BatchMemOp|W(ait|rite)Value\d+)", CallRole.WORK, 0, False),
    ("GraphLaunch|Memcpy[23]D(Peer)?Async", CallRole.WORK, 1, False),
    (r"Memcpy([DH]to[DH])?Async|MemsetD\d+Async", CallRole.WORK, 3, False),
    (r"MemcpyPeerAsync|MemsetD2D\d+Async", CallRole.WORK, 5, False),
    # These wait, name no stream, or free memory that captured work may use.
    (r"(Launch|Memcpy|Memset)\w*|MemFree(Host)?|(Ctx|Stream|Event)Synchronize", CallRole.WORK, -1, False),
)


@contextmanager
def trace(gpu: Gpu, callback: int) -> Iterator[Tracing]:
    try:
        cupti = _load_cupti()
    except LibraryNotFoundError:
        raise UnsupportedError("CUPTI was not found; install nvidia-cuda-cupti-cu12") from None
    subscriber = ctypes.c_void_p()
    _check(cupti.call("cuptiSubscribe", ctypes.byref(subscriber), callback, None))
    try:
        for number in (calls := _traced_calls(cupti)):
            _check(cupti.call("cuptiEnableCallback", 1, subscriber, _DRIVER_DOMAIN, number))
        yield Tracing(calls, partial(gpu.cuda.get, "cuStreamCreateWithPriority", 0, 0), _is_nccls)
    finally:
        cupti.call("cuptiUnsubscribe", subscriber)


@cache
def _load_cupti() -> Library:
    return open_library(_SEARCH.candidates("cupti"), lambda library: library.need(["cuptiSubscribe"]))


@cache
def _traced_calls(cupti: Library) -> dict[int, TracedCall]:
    calls, text = {}, ctypes.c_char_p()
    for number in range(_MOST_CALLS):
        if cupti.call("cuptiGetCallbackName", _DRIVER_DOMAIN, number, ctypes.byref(text)):
            continue
        name = re.sub(r"(_v\d)?(_pt\w\w)?$", "", (text.value or b"").decode(), count=1)
        if found := next(
            (fields for pattern, *fields in _CALLS if re.fullmatch(f"cu({pattern})", name)), None
        ):
            calls[number] = TracedCall(name, *found)  # type: ignore[arg-type]
    return calls


def _check(status: int) -> None:
    if status == _ANOTHER_SUBSCRIBER:
        raise UnsupportedError("a profiler, a debugger or another thread has CUPTI")
    if status:
        raise UnsupportedError(f"CUPTI failed with error {status}")


def _is_nccls(kernel: str) -> bool:
    return "ncclDevKernel" in kernel or "ncclKernel" in kernel or "ncclSym" in kernel
