cimport cython
from infinirt_core.device.abi cimport GetCurrentFn, Launch, LaunchFn, SetCurrentFn, WordFn
from infinirt_core.device.resource cimport Handle


@cython.final
cdef class Driver:
    cdef readonly object device, calls
    cdef set host_threads
    cdef Py_ssize_t host_functions
    cdef bint is_preloaded, has_room
    cdef readonly str name
    cdef readonly dict hooks
    cdef readonly list queues, orphans, spare_events, spare_streams, graveyard, burials
    cdef public object lost, backlog, host_pool
    cdef readonly object downloads
    cdef public bint has_host_access
    cdef object failure
    cdef int not_ready
    cdef bint never_blocks, copy_takes_kind, stays, on_failure
    cdef size_t token
    cdef public size_t strided_kernel
    cdef GetCurrentFn get_current
    cdef SetCurrentFn set_current
    cdef LaunchFn launch_fn
    cdef WordFn copy_fn[4]
    cdef WordFn fill_fn, record_fn, event_query_fn, event_wait_fn, wait_event_fn
    cdef WordFn stream_query_fn, graph_launch_fn, host_call_fn, is_capturing_fn

    cpdef bind(self, calls)
    cdef size_t enter(self) noexcept nogil
    cdef void leave(self, size_t previous) noexcept nogil
    cdef int run(self, WordFn function, size_t a, size_t b, size_t c, size_t d, size_t e) noexcept
    cdef int run_anywhere(self, WordFn function, size_t a, size_t b, size_t c, size_t d, size_t e) noexcept
    cdef bint keeps_gil(self) noexcept
    cdef int spin(self, WordFn query, size_t handle, double seconds) noexcept nogil
    cdef bint is_capturing(self, size_t stream) noexcept
    cdef bint stream_done_soon(self, size_t stream) except -1
    cpdef expect_default_streams(self)
    cdef int check(self, int status, str call) except -1
    cpdef int usable(self) except -1
    cdef int launch(self, Launch* launch, size_t stream) except -1
    cdef int copy(self, size_t dst, size_t src, size_t nbytes, int kind, size_t stream) except -1
    cdef int fill(self, size_t dst, int byte, size_t nbytes, size_t stream) except -1
    cdef int host_call(self, size_t function, size_t argument, size_t stream) except -1
    cpdef int graph_launch(self, size_t executable, size_t stream) except -1
    cpdef int record(self, size_t event, size_t stream) except -1
    cpdef int wait_event(self, size_t stream, size_t event) except -1
    cpdef bint event_done(self, size_t event) except -1
    cpdef bint stream_done(self, size_t stream) except -1
    cdef bint event_done_soon(self, size_t event, double waited, double left) except -1
    cpdef int await_event(self, size_t event, double deadline) except -1
    cpdef int issue(self, op, size_t stream) except -1
    cpdef int raise_failure(self) except -1
    cpdef Handle own(self, str destroy, size_t value)
    cpdef Handle event(self, bint timing)
    cpdef Handle own_until_quiet(self, str destroy, value)


cdef object pack(Launch* launch)
cdef int unpack(op, Launch* launch) except -1
