"""Typed fills. An element is given as its bytes, or as one byte if they are all alike."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.plugin._threads.bodies import repeat_word
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.string import memcmp

from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.foreign import device_array
from infinirt_core._kernels.declarations import Parameter
from infinirt_core._kernels.values import FORMATS, pack_value
from infinirt_core._memory.layout import TensorRegion, blank_tensor
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.records import ParamInfo

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import capture_on_this_thread
    from infinirt_core._engine.checks import wrong_type
    from infinirt_core._engine.queue import current_observers
    from infinirt_core._memory.region import address_of
    from infinirt_core._transfer.regions import is_direct

# The calling thread fills less than this sooner than the CPU's workers could.
FILLED_AT_ONCE = cython.declare(cython.size_t, 256 << 10)
WORD = cython.declare(cython.Py_ssize_t, 8)
_PACKERS = cython.declare(dict, {DataType(name): struct.Struct(form).pack for name, form in FORMATS.items()})


def element_of(value: object, dtype: Any) -> bytes:
    """A number's bytes. The number must fit as it would for a kernel's parameter of that type."""
    if (type(value) is float or type(value) is int) and (pack := _PACKERS.get(dtype)) is not None:
        try:
            return cython.cast(bytes, pack(value))
        except (OverflowError, struct.error):
            pass  # `pack_value` says what is wrong.
    return pack_value(value, _parameter_of(dtype))[: dtype.itemsize]


@cache
def _parameter_of(dtype: DataType) -> Parameter:
    return Parameter(dtype, ParamInfo(dtype.itemsize), "the value", False, 0)


def assign(transfers: Transfers, queue: Queue, dst: object, value: object) -> cython.int:
    if not isinstance(dst, Region) and (imported := device_array(transfers.context, dst, queue)) is not None:
        dst = imported
    if not isinstance(dst, TensorRegion):
        return wrong_type(dst, "dst", "a tensor on the device (`fill` sets bytes)")
    tensor: TensorRegion = cython.cast(TensorRegion, dst)
    return repeat_element(transfers, queue, tensor, element_of(value, tensor._dtype))


def assign_now(transfers: Transfers, dst: TensorRegion, element: bytes) -> cython.int:
    """Fill a new, contiguous tensor. No capture sees it."""
    dst._allocation.stay_put()
    if (observers := current_observers()) is not None:
        observers.host_accessed(region=dst, writes=True)
    if not dst.nbytes:
        return 0
    if _suits_this_thread(dst, element):
        repeat_word(cython.cast(cython.p_char, address_of(dst)), _word_of(element), dst.nbytes)
        return 0
    queue: Queue = transfers.context.helper_queue()
    if _is_one_byte(element):
        queue.fill(dst._allocation.resource, address_of(dst), element[0], dst.nbytes)
    elif len(element) > WORD or not transfers.fill_elements(queue, dst, _word_of(element), True):
        _repeat_by_copies(transfers, queue, dst, element)
        if observers is not None:
            queue.drain(INFINITY)
            observers.host_waited(driver=queue.driver, point=queue)
    queue.drain(INFINITY)
    dst._allocation.use().holder = 0
    return 0


def write_at_each_replay(tensor: TensorRegion, write: Callable[[Queue], object]) -> None:
    """If this thread is capturing, record `write`, which gives a new tensor its first contents again."""
    if (capture := capture_on_this_thread(tensor._allocation.context.driver)) is not None:
        tensor._allocation.forget_contents()
        write(capture.origin)
        capture.share_origin()


def repeat_element(transfers: Transfers, queue: Queue, dst: TensorRegion, element: bytes) -> cython.int:
    dst._admit(queue.driver, True)
    if not dst.nbytes:
        return 0
    if _is_one_byte(element):
        return transfers.fill_region(queue, dst, element[0])
    if _suits_this_thread(dst, element) and is_direct(queue, dst, dst) and queue.is_idle():
        dst._allocation.is_host_written = True
        dst._allocation.use()  # Asking the stream may have let another thread close it.
        repeat_word(cython.cast(cython.p_char, address_of(dst)), _word_of(element), dst.nbytes)
    elif len(element) > WORD or not transfers.fill_elements(queue, dst, _word_of(element), False):
        _repeat_by_copies(transfers, queue, dst, element)
    return 0


@cython.cfunc
def _suits_this_thread(dst: TensorRegion, element: bytes) -> cython.bint:
    is_short: cython.bint = dst.is_contiguous and dst.nbytes < FILLED_AT_ONCE and len(element) <= WORD
    return is_short and dst._allocation.context.has_host_access


@cython.cfunc
def _is_one_byte(element: bytes) -> cython.bint:
    start: cython.p_char = element
    return not memcmp(start, start + 1, len(element) - 1)


@cython.cfunc
def _word_of(element: bytes) -> cython.ulonglong:
    """An element of at most 8 bytes, repeated to fill them."""
    start: cython.p_char = element
    last: cython.Py_ssize_t = len(element) - 1
    word: cython.ulonglong = 0
    place: cython.Py_ssize_t
    for place in range(WORD):
        byte: cython.ulonglong = start[place & last] & 255  # The length is a power of two.
        word |= byte << (8 * place)
    return word


def _repeat_by_copies(transfers: Transfers, queue: Queue, dst: TensorRegion, element: bytes) -> None:
    """Fill by copies: for complex128, and for a backend with no `element_fill_kernel`."""
    import numpy as np

    first: Region = transfers.temporary(len(element), False)
    transfers.write_now(first, np.frombuffer(element, np.uint8))
    if transfers.context.builtin_kernel("strided_kernel"):
        repeated = blank_tensor()._lay_over(first._allocation, 0, dst.dtype, dst.shape, [0] * len(dst.shape))
        transfers.copy(queue, dst, repeated, True)
        return
    # With only plain copies, each doubles what is done.
    dense: Region = dst if dst.is_contiguous else transfers.temporary(dst.nbytes, False)
    done = len(element)
    transfers.copy(queue, dense._part(0, done), first, False)
    while step := min(done, dst.nbytes - done):
        transfers.copy(queue, dense._part(done, step), dense._part(0, step), False)
        done += step
    if dense is not dst:
        transfers.copy(queue, dst, dense, False)
