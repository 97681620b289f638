cimport cython
from infinirt_core._engine.abi cimport WordFn
from infinirt_core._engine.queue cimport Queue
from infinirt_core._engine.work cimport ByteAccess, access_address
from infinirt_core._graph.footprint cimport Footprint
from infinirt_core._graph.replay.program cimport Program
from infinirt_core._kernels.launch cimport Launcher
from infinirt_core._memory.allocation cimport Allocation

# A slot of a native node that takes one of the values.
cdef struct Use:
    unsigned long long* slot
    Py_ssize_t value, node

cdef struct Update:
    WordFn function
    size_t a, b, c
    bint is_due


@cython.final
cdef class Arguments:
    # Whether a tensor parameter overlaps other memory of the graph, or could. The optimiser took it not to.
    cdef readonly bint is_aliased
    # The place in `bits` of each name and declared type, and for each place a name, a kernel and its parameter.
    cdef dict places
    cdef list examples
    cdef unsigned long long* bits
    # For each tensor parameter, whether a kernel may write it.
    cdef dict writes
    cdef Footprint footprint

    cdef list bind(self, Queue queue, dict values)


cdef class PatchedProgram(Program):
    cdef Arguments arguments
    cdef Use* uses
    cdef Update* updates
    cdef Py_ssize_t use_count, node_count

    cpdef int run(self, Queue queue) except -1
