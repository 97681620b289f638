cimport cython
from infinirt_core._engine.queue cimport Queue
from infinirt_core._engine.work cimport NO_PARAM, READ, WRITE, ByteAccess
from infinirt_core._memory.region cimport Region
from infinirt_core._transfer.route cimport Transfers


@cython.final
cdef class DeclaredBlock:
    cdef Queue queue
    cdef tuple accesses
    # While it is open: the capture and its span, or else what the accesses' memory needs to stay alive.
    cdef object capture, span
    cdef list resources
