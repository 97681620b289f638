cimport cython
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.lifetimes cimport Keep
from infinirt_core._engine.queue cimport Queue
from infinirt_core._interop.dlpack cimport _DECODED
from infinirt_core._interop.dlpack_abi cimport DLTensor
from infinirt_core._interop.exchange cimport DLPackExchangeAPI, exchange_of


@cython.final
cdef class PlainType:
    cdef DLPackExchangeAPI* exchange
    # Its library's `plain_holder`.
    cdef object holder_of


cdef size_t hold_plain_array(Context context, Queue queue, array, dtype, bint may_be_strided) except? 0


# An object that the batch of this epoch holds. While that batch is open, no other object can take its address.
cdef struct Held:
    size_t identity
    unsigned long long epoch

cdef enum:
    HELD_SLOTS = 251

cdef Held _held[HELD_SLOTS]
