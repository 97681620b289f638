"""Finds the `Device` of a context. The layers below know only the context."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infinirt_core._engine.context import Context

if TYPE_CHECKING:
    from infinirt_core._api.device import Device

device_of: dict[Context, Device] = {}
