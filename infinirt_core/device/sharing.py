"""Memory across devices and processes."""

from __future__ import annotations

import os
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from infinirt_core.device.buffer import Buffer, byte_view
from infinirt_core.device.checks import as_size, wrong_type
from infinirt_core.device.memory import Region, borrow
from infinirt_core.device.resource import Keep
from infinirt_core.device.upkeep import collect, drain_all
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError

if TYPE_CHECKING:
    from infinirt_core.device.device import Device
    from infinirt_core.device.resource import Handle
    from infinirt_core.device.stream import Stream


@dataclass(frozen=True)
class SharedBuffer:
    """Names a buffer of another process on this host, for `Device.open_shared`. It can be pickled."""

    backend: str
    host: str
    token: bytes
    whole_bytes: int
    offset: int
    nbytes: int


class _Mapping(NamedTuple):
    handle: Handle
    token: bytes


def allocate_shared(device: Device, nbytes: object) -> Buffer:
    """Outside the pool, which would give the bytes out again while another process still uses them."""
    size = as_size(nbytes, "the size in bytes")
    collect(device._driver)
    address, token = device._driver.call("shared_alloc", max(size, 1))
    return _mapped(device, address, token, size)


def open_shared(device: Device, shared: SharedBuffer) -> Buffer:
    if not isinstance(shared, SharedBuffer):
        wrong_type(shared, "shared", "what `Buffer.share` returned")
    if (shared.backend, shared.host) != (device.type, os.uname().nodename):
        raise DeviceMismatchError(
            f"a {shared.backend} buffer on {shared.host} cannot be opened on {device} here"
        )
    address = device._driver.call("shared_open", shared.token, max(shared.whole_bytes, 1))
    return _mapped(device, address, shared.token, shared.whole_bytes)[shared.offset :][: shared.nbytes]


def _mapped(device: Device, address: int, token: bytes, nbytes: int) -> Buffer:
    mapping = _Mapping(device._driver.own_until_quiet("shared_close", address), token)
    return byte_view(borrow(device._driver, mapping, address, nbytes, False, False), address, nbytes)


def handle_of(buffer: Buffer) -> SharedBuffer:
    memory = buffer._memory
    resource = memory.use()
    if not (isinstance(resource, Keep) and isinstance(resource.payload, _Mapping)):
        raise ArgumentError(f"{memory} cannot be shared; allocate it with `Device.alloc_shared`")
    place = buffer._address - memory.address, buffer.nbytes
    return SharedBuffer(
        buffer.device.type, os.uname().nodename, resource.payload.token, memory.nbytes, *place
    )


def copy_peer(stream: Stream, dst: Region, src: Region) -> None:
    queue, device = stream._use(), stream.device
    queue.admit_wait("a peer copy")
    for side, name in ((dst, "dst"), (src, "src")):
        if not isinstance(side, Region):
            wrong_type(side, name, "a Buffer or a TensorView")
    dst._admit(queue.driver, True)
    src._admit(src._memory.driver, False)
    peer = src.device
    is_plain = all(side.is_contiguous and not side.is_host for side in (dst, src))
    is_alike = dst.nbytes == src.nbytes > 0 and dst._dtype is src._dtype
    if peer is device:
        stream.copy(dst, src)
    elif peer.type == device.type and device.capabilities["peer_copy"].is_native and is_plain and is_alike:
        drain_all(peer._driver, inf)
        dst._memory.is_pinned_down = True
        queue.hold(src._memory.resource)
        queue.submitting(dst._memory.resource)
        try:
            queue.driver.call("copy_peer", dst._address, peer.index, src._address, src.nbytes, queue.handle)
        finally:
            queue.submitted()
    else:
        staged = src.numpy()
        stream.copy(dst, staged if src._dtype else staged.data)
