"""Other libraries' device arrays as the operands of our work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._engine.context import Context
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.dlpack import HOST, import_for
from infinirt_core._interop.records import without_records
from infinirt_core._memory.layout import TensorRegion

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

# NumPy's types of array and scalar, once they are needed. Importing NumPy is slow.
_numpy_types = cython.declare(tuple, None)


def device_array(context: Context, value: Any, queue: Queue) -> TensorRegion | None:
    """View a device array in place, with its pending work ordered before the queue's next, or return None.

    A NumPy array is one only on the CPU.
    """
    global _numpy_types
    if _numpy_types is None:
        import numpy as np

        _numpy_types = np.ndarray, np.generic
    if isinstance(value, _numpy_types):
        if context.dlpack_type != HOST or not isinstance(value, _numpy_types[0]):
            return None
        value = without_records(value)
    blank: TensorRegion = TensorRegion.__new__(TensorRegion)
    if hasattr(value, "__dlpack__"):
        return import_for(context, value, queue, blank)
    if hasattr(value, "__cuda_array_interface__"):
        from infinirt_core._interop.cuda_array import import_interface

        return import_interface(context, value, queue, blank)  # type: ignore[no-any-return]
    return None
