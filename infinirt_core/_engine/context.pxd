cimport cython
from infinirt_core._engine.captures cimport _captures
from infinirt_core._engine.driver cimport Driver, is_only_thread
from infinirt_core._engine.handles cimport Handles
from infinirt_core._engine.queue cimport Queue, _loans, current_observers, end_loans


@cython.final
cdef class Context:
    cdef readonly Driver driver
    cdef readonly Handles handles
    cdef readonly object capabilities
    # The names of the capabilities that the backend provides itself.
    cdef readonly frozenset native
    cdef readonly str backend
    cdef readonly int index
    cdef readonly object dlpack_type
    cdef readonly bint has_host_access, is_cuda
    # Every queue that is open, or that may have work left.
    cdef readonly list queues
    # The queues whose streams were closed or dropped, and that are still in `queues`.
    cdef readonly list closed_queues
    # Moves the bytes of immediate transfers. No capture sees it.
    cdef readonly Queue transfer_queue
    # A queue that has run our own kernels before the program made any stream. The first stream takes it over.
    cdef Queue unclaimed
    cdef readonly object downloads
    # The `fences` of `downloads`, which is empty when none is pending.
    cdef list download_fences
    # How many native captures are open on private streams. Waiting for the whole device would spoil them.
    cdef Py_ssize_t private_captures
    cdef dict builtin_kernels
    cdef object backlog
    cdef bint is_preloaded

    cpdef Queue new_queue(self, str name, bint high_priority, borrowed)
    cpdef Queue helper_queue(self)
    cpdef size_t builtin_kernel(self, str hook) except? 0
    cdef bint is_known_idle(self) noexcept
    cpdef int await_all(self, double deadline) except -1
    cpdef int drain_all(self, double deadline) except -1
    cpdef bint collect(self) except -1
    cpdef int destroy_unused(self) except -1
    cdef int remove_closed_queues(self) except -1
    cpdef bint is_capturing(self) noexcept
    cdef Queue in_foreign_capture(self)
