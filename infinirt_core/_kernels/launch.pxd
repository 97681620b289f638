cimport cython
from infinirt_core._engine.abi cimport Launch
from infinirt_core._engine.checks cimport as_lengths, wrong_type
from infinirt_core._engine.inline_checks cimport as_int
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.lifetimes cimport Owner
from infinirt_core._engine.queue cimport Queue
from infinirt_core._engine.work cimport (
    GRID_X, NO_PARAM, READ, WRITE, ByteAccess, KernelWork, kernel_work, symbolic_access)
from infinirt_core._interop.foreign cimport device_array
from infinirt_core._interop.plain cimport hold_plain_array
from infinirt_core._memory.allocation cimport Allocation
from infinirt_core._memory.allocator cimport Allocator
from infinirt_core._memory.region cimport Region, address_of

cdef enum Kind:
    READS = 1
    WRITES = 2
    READS_AND_WRITES = 3
    ANYWHERE = 4
    INTEGER
    UNSIGNED64
    FLOAT32
    FLOAT64
    OTHER_VALUE

cdef struct Slot:
    Kind kind
    # Where its value goes. That is its own index unless it is wide.
    unsigned int start
    long long lowest, highest
    # The pointee's `DataType`, or NULL if a tensor may have any, and the bits that an address must not have.
    void* pointee
    size_t misalignment
    bint reaches_allocation, is_unused


@cython.final
cdef class Strided:
    cdef readonly object view


cdef class Launcher:
    cdef readonly str name
    cdef readonly tuple params
    cdef readonly unsigned int max_threads
    cdef readonly tuple _parameters
    cdef readonly Context _context
    cdef readonly Owner _module
    cdef Driver _driver
    cdef readonly tuple _allocators
    # The plugin's module, for looking the kernel up again.
    cdef object _loaded
    # What errors call each argument.
    cdef tuple _labels
    # Keeps the module loaded, and stands for its variables if the kernel may use them.
    cdef ByteAccess _module_access
    # Zero until the kernel's code is on the device.
    cdef readonly size_t _handle
    cdef unsigned int _max_shared, _slot_count
    cdef unsigned int _max_block[3]
    cdef unsigned int _max_grid[3]
    cdef Slot* _slots
    cdef bytes _wide
    # Why its code may reach more than its arguments, if it may.
    cdef str _opaque
    # Whether integers or structs among its arguments may hold addresses, whose memory must stay alive.
    cdef bint _hides_addresses
    # The shapes that its code requires, if any.
    cdef readonly tuple _block, _cluster
    # Whether it has such shapes, or handles by shape, and so needs `_fit`.
    cdef bint _is_particular
    cdef readonly bint _specializes
    # The latest shape that `_fit` passed, and its handle.
    cdef size_t _fitted_shape, _fitted_handle
    cdef dict _handles
    # For each struct parameter, the dtype of the latest NumPy scalar that fitted it.
    cdef dict _fitting_structs
    # What the optimiser has learnt of its variants.
    cdef readonly dict _variants

    cdef int _enqueue(self, Queue queue, grid, block, tuple args, shared, cluster, cooperative) except -1
    cdef int _fit(self, Launch* launch) except -1
    cdef tuple _read_grid(self, grid, Launch* launch)
    cdef unsigned int _read_length(self, Launch* launch, int axis, value) except? 0
    cdef unsigned int _grid_length(self, KernelWork work, int axis, value) except? 0
    cdef int _submit(self, Queue queue, Launch* launch, tuple args, tuple grid_params) except -1
    cdef int _pack(self, Py_ssize_t index, value, unsigned long long* bits) except -1
    cdef int _pack_region(self, Py_ssize_t index, Region region, bint may_be_strided, unsigned long long* bits) except -1
    cdef bint _pack_plain(self, Py_ssize_t index, value, Queue queue, unsigned long long* bits) except -1
    cdef int _pack_other(self, Py_ssize_t index, value, unsigned long long* bits) except -1
    cdef object _foreign(self, Py_ssize_t index, value, Queue queue)
    cdef int _check_region(self, Py_ssize_t index, Region region, bint may_be_strided) except -1
    cdef ByteAccess _describe(self, Py_ssize_t index, value, Queue queue, unsigned long long* bits)
    cdef str _gather(self, Py_ssize_t index, value, Queue queue, Launch* launch, list accesses)
    cpdef ByteAccess _reach(self, ByteAccess access)
