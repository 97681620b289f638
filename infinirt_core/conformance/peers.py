"""A backend's other devices."""

from __future__ import annotations

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import always_loses_memory, noise
from infinirt_core.plugin.discovery import load_plugin


@pytest.fixture
def peer(device: rt.Device) -> rt.Device:
    """The backend's next device."""
    count = len(load_plugin(device.type).devices)
    if count == 1:
        pytest.skip(f"{device.type} has one device")
    try:
        return rt.device(f"{device.type}:{(device.index + 1) % count}")
    except rt.Error as error:
        pytest.skip(f"the next device does not open: {error}")


def test_an_index_opens_its_own_device(device: rt.Device, peer: rt.Device) -> None:
    if load_plugin(device.type).devices[device.index].shares_memory:
        pytest.skip("the devices share their memory")
    assert not always_loses_memory(peer, device.alloc), (
        f"what {device} allocates is taken from {peer}: an index is ignored, or `shares_memory` is missing"
    )


def test_copies_go_to_and_from_a_peer(device: rt.Device, peer: rt.Device) -> None:
    for receiver, sender in ((device, peer), (peer, device)):
        source, target = sender.asarray(noise(70_001)), receiver.zeros(70_003, "uint8")
        receiver.stream().copy_peer(target[1:-1], source)
        assert np.array_equal(target.numpy(), [0, *noise(70_001), 0])
