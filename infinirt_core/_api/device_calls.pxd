from infinirt_core._api.assigning cimport assign_now, element_of
from infinirt_core._api.buffer cimport new_buffer
from infinirt_core._api.event cimport Event
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._engine.captures cimport _captures, admit_outside_captures, capture_on_this_thread
from infinirt_core._engine.checks cimport deadline_after
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._memory.allocator cimport Allocator, await_other_libraries
from infinirt_core._memory.region cimport Region
from infinirt_core._transfer.route cimport Transfers


cdef class DeviceCalls:
    cdef readonly Driver _driver
    cdef readonly Context _context
    cdef readonly Transfers _transfers
    cdef readonly Allocator _allocator, _pinned_allocator
    # None until it is first asked for.
    cdef Stream _default_stream
    # How many streams have been named by their number.
    cdef size_t _numbered_streams

    cdef TensorView _filled(self, TensorView tensor, bytes element)
    cdef Stream _default(self)
    cdef Stream _new_stream(self, name, bint high_priority)
    cdef Event _new_event(self, bint timing)
    cpdef Region _duplicate(self, Region region)
    cdef int _synchronize(self, timeout) except -1
    cdef tuple _mem_info(self)
