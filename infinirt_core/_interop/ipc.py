"""Memory across devices and processes."""

from __future__ import annotations

import os
from dataclasses import dataclass
from math import inf
from weakref import WeakValueDictionary

from infinirt_core._engine.checks import as_size, wrong_type
from infinirt_core._engine.context import Context
from infinirt_core._engine.lifetimes import Keep
from infinirt_core._engine.queue import Queue
from infinirt_core._memory.allocation import Allocation, borrow
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError


@dataclass(frozen=True)
class SharedBuffer:
    """Names a buffer of another process on this host, for `Device.open_shared`. It can be pickled."""

    backend: str
    host: str
    token: bytes
    whole_bytes: int
    offset: int
    nbytes: int


class _Mapping:
    def __init__(self, context: Context, address: int, token: bytes) -> None:
        self.address, self.token = address, token
        # The CPU unmaps at once. Other drivers wait for the whole device to do it.
        own = context.handles.own if context.driver.calls.never_blocks else context.handles.own_until_idle
        self._handle = own("shared_close", address)
        _mappings[context, token] = self


# Each shared allocation is mapped once, so that two buffers on it are seen to overlap.
_mappings: WeakValueDictionary[tuple[Context, bytes], _Mapping] = WeakValueDictionary()


def allocate_shared(context: Context, nbytes: object) -> Allocation:
    """Allocate outside the allocator, which would reuse the bytes while another process still has them."""
    size = as_size(nbytes, "the size in bytes")
    context.collect()
    return _allocation(context, _Mapping(context, *context.driver.call("shared_alloc", max(size, 1))), size)


def open_shared(context: Context, shared: SharedBuffer) -> Allocation:
    if not isinstance(shared, SharedBuffer):
        wrong_type(shared, "shared", "what `Buffer.share` returned")
    if (shared.backend, shared.host) != (context.backend, os.uname().nodename):
        raise DeviceMismatchError(
            f"a {shared.backend} buffer on {shared.host} cannot be opened on {context.driver.name} here"
        )
    if (mapping := _mappings.get((context, shared.token))) is None:
        context.collect()
        address = context.driver.call("shared_open", shared.token, max(shared.whole_bytes, 1))
        mapping = _Mapping(context, address, shared.token)
    return _allocation(context, mapping, shared.whole_bytes)


def _allocation(context: Context, mapping: _Mapping, nbytes: int) -> Allocation:
    allocation = borrow(context, mapping, mapping.address, nbytes, False, False)
    allocation.is_watched = True
    return allocation


def handle_of(region: Region) -> SharedBuffer:
    allocation = region._allocation
    resource = allocation.use()
    if not (isinstance(resource, Keep) and isinstance(resource.payload, _Mapping)):
        raise ArgumentError(f"{allocation} cannot be shared; allocate it with `Device.alloc_shared`")
    names = allocation.context.backend, os.uname().nodename, resource.payload.token
    return SharedBuffer(*names, allocation.nbytes, region._offset, region.nbytes)


def copy_directly(queue: Queue, dst: Region, src: Region) -> bool:
    """Queue a copy from another device if the backend can do it, and say whether it could."""
    context, peer = dst._allocation.context, src._allocation.context
    is_plain = all(side.is_contiguous and not side.is_host for side in (dst, src))
    is_alike = src.nbytes > 0 and dst._dtype is src._dtype and dst._layout()[1] == src._layout()[1]
    can_copy = peer.backend == context.backend and context.capabilities["peer_copy"].is_native
    if not (can_copy and is_plain and is_alike):
        return False
    peer.drain_all(inf)
    for side in (dst, src):
        side._allocation.stay_put()
        queue.hold(side._allocation.resource)
    dst._allocation.is_host_written = True
    queue.begin_call(None)
    try:
        queue.driver.call("copy_peer", dst._address, peer.index, src._address, src.nbytes, queue.handle)
    finally:
        queue.end_call()
    if dst._allocation.home_stream:
        queue.lead(dst._allocation.home_stream)
    return True
