"""NumPy's arrays of records, which are bytes to a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core.plugin.errors import ArgumentTypeError

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt


def without_records(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """View records as uint8, with a last axis for each one's bytes. Any other array is returned as it is."""
    record = array.dtype
    if record.names is None:
        return array
    if record.hasobject or not record.isnative:
        raise ArgumentTypeError(f"the fields of {record} must be numbers, in this machine's byte order")
    if not _alignment_in_c(record):
        raise ArgumentTypeError(
            f"the fields of {record} are not aligned as a C struct's are; make the dtype with `align=True`, "
            'or pass `array.view("uint8")` if the struct is packed'
        )
    return array[..., None].view("uint8")


def _alignment_in_c(dtype: np.dtype[Any]) -> int:
    """A struct's alignment, or zero if a field is misaligned in an array's first or second record."""
    if dtype.base.fields is None:
        return dtype.alignment
    fields = [(_alignment_in_c(field), offset) for field, offset, *_ in dtype.base.fields.values()]
    if not all(alignment and offset % alignment == 0 for alignment, offset in fields):
        return 0
    strictest: int = max([alignment for alignment, _ in fields], default=1)
    return 0 if dtype.base.itemsize % strictest else strictest
