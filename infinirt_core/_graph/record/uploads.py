"""Finds a host array that changes in a capture after its upload was recorded."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from infinirt_core._graph.nodes import Source
from infinirt_core.plugin.errors import CaptureError

_PIECE_BYTES = 16 << 20


class Uploads:
    """Checksums of uploaded arrays. A replay reads only the last contents, unlike the eager calls."""

    def __init__(self) -> None:
        self._seen: list[tuple[Any, int, Source]] = []

    def add(self, array: Any, source: Source) -> None:
        self._seen.append((array, _checksum(array), source))

    def check(self) -> None:
        for array, checksum, source in self._seen:
            if _checksum(array) != checksum:
                raise CaptureError(
                    f"the array that is uploaded at {source} was changed later in the capture, and a replay "
                    "would upload only its last contents; use an array for each upload, or `Device.asarray`"
                )


def _checksum(array: Any) -> int:
    from infinirt_core._transfer.pieces import split

    checksum = 0
    for piece in split(array, _PIECE_BYTES):
        checksum = crc32(piece.tobytes(), checksum)
    return checksum
