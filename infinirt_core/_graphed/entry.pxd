cimport cython
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._engine.queue cimport Queue
from infinirt_core._graph.footprint cimport Footprint
from infinirt_core._graph.lock cimport enter_locks, leave_locks
from infinirt_core._graph.replay.executable cimport Executable
from infinirt_core._graphed.call cimport Call
from infinirt_core._graphed.guards cimport Guard
from infinirt_core._memory.allocation cimport allocate, borrow
from infinirt_core._memory.region cimport byte_view
from infinirt_core._transfer.gather cimport copy_all
from infinirt_core._transfer.route cimport Transfers


@cython.final
cdef class Entry:
    cdef readonly object trace, graph
    cdef Executable executable
    # The locks of all that it shares memory with, which are held from the copies in to the copies out.
    cdef tuple locks
    cdef Footprint footprint
    # For each input, whether the graph may write it.
    cdef list written
    # Whether its one result is a tensor of ours.
    cdef bint has_bare_result
    # Whether it is only for arguments with the strides that it was captured with.
    cdef bint keeps_strides
    # By a call's lengths: the four lists of its `Copies`, the outputs as they are cut, and whether that left gaps.
    cdef readonly dict views

    cpdef bint is_aliased(self, list tensors) except -1
    cdef replay(self, Call call, tuple views, bint reuse_outputs)


@cython.final
cdef class Variant:
    # Both are None once it is released.
    cdef public Guard guard
    cdef public object entry
    # The count of calls at its last use.
    cdef public unsigned long long last_use
    # Its key, the sizes of the blocks that releasing it frees, by their ids, and its weak references.
    cdef public object key, blocks, watches
    cdef public bint has_foreign_state
    # The ids of the arguments that it uses in place, and the addresses of other libraries' arrays in its state.
    cdef public object roots, addresses
    cdef object __weakref__
