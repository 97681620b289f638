cimport cython
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.lifetimes cimport Handle, Resource
from infinirt_core._engine.work cimport ByteAccess, Work
from infinirt_core._memory.allocation cimport Allocation
from infinirt_core._memory.allocator cimport Block
from infinirt_core._transfer.route cimport Transfers


@cython.final
cdef class GraphBlocks:
    cdef readonly list blocks


@cython.final
cdef class Recording(Resource):
    cdef readonly Transfers transfers
    cdef readonly Context context
    cdef readonly str name
    # The nodes: each one's work, and the indices of the nodes that it followed.
    cdef readonly list works, after
    # For each node, the labels that were open around it, outermost first. None if the capture had none.
    cdef public list labels
    # Whether it is another recording with timing events put in, whose replay the observers have seen.
    cdef public bint is_instrumented
    # The indices of the nodes that came from an executable made with `optimize=False`.
    cdef public set fixed
    # What must still be open at a launch.
    cdef public list owners
    # What its work uses.
    cdef readonly list resources
    cdef readonly GraphBlocks held
    # Its own lock, and all that a replay takes, in the order that every replay takes them.
    cdef public object own_lock
    cdef public tuple locks
    # The backend's graph as captured. There is one only where another library could have added to it.
    cdef public Handle native
    # Whether `native` can be replayed unchanged. Parameters, conditionals and eager segments leave placeholders
    # in it, and a pool moves its temporaries. We then rebuild it, keeping only other libraries' nodes.
    cdef public bint can_replay_native
    # Why the nodes are not all of `native`, which can then only be replayed as it is.
    cdef public str unreadable_reason
    # Other libraries' objects that own memory which it uses, and whether one of them captured it.
    cdef public object keep_alive
    cdef public bint is_imported
    # The size of each block of memory that other libraries hold for it, by its address.
    cdef public dict foreign_blocks
    # What other libraries must do before each launch. Each gets the stream's handle.
    cdef public tuple prologues
    # The stream that it was captured on, and the scope of what was allocated in that capture.
    cdef public object stream, scope

    # The rest follows from the nodes.
    cdef readonly frozenset param_names
    cdef readonly set kinds
    cdef readonly bint is_one_chain
    cdef readonly list host_works
    # The allocations that it writes, and of which the host or another library must be told.
    cdef readonly list written_for_others
    cdef object __weakref__

    cpdef int set_nodes(self, list works, list after) except -1
    cpdef int set_resources(self, list resources) except -1


cpdef bytearray join_points(list after)
