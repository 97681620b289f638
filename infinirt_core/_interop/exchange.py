"""DLPack's table of C functions, through which a library describes its arrays without running Python."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.infinirt_core._interop.dlpack_abi import capsule_is_named, capsule_pointer

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._interop.exchange import DLPackExchangeAPI

    from infinirt_core import cython_types as cython
else:
    import cython


def exchange_of(kind: object) -> cython.pointer[DLPackExchangeAPI]:
    """The table of a type of array, or NULL if it has none that we can read. It lives for ever."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    raw: cython.p_void = cython.cast(cython.p_void, capsule)
    table: cython.pointer[DLPackExchangeAPI] = cython.NULL
    if capsule_is_named(raw, b"dlpack_exchange_api"):
        table = cython.cast(cython.pointer[DLPackExchangeAPI], capsule_pointer(raw, b"dlpack_exchange_api"))
        if table.header.version.major != 1 or table.dltensor_from_py_object_no_sync == cython.NULL:
            table = cython.NULL
    return table
