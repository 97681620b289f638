cimport cython
from infinirt_core._engine.abi cimport MAX_PARAMS, Launch
from infinirt_core._engine.checks cimport as_int, wrong_type
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.lifetimes cimport Owner
from infinirt_core._engine.queue cimport Queue
from infinirt_core._engine.work cimport NO_PARAM, WRITE, ByteAccess, KernelWork, kernel_work, symbolic_access
from infinirt_core._memory.allocation cimport Allocation
from infinirt_core._memory.allocator cimport Allocator
from infinirt_core._memory.region cimport Region, address_of

cdef enum Kind:
    READS = 1
    WRITES = 2
    READS_AND_WRITES = 3
    ANYWHERE = 4
    INTEGER
    FLOAT32
    FLOAT64
    OTHER_SCALAR

cdef struct Slot:
    Kind kind
    long long lowest, highest


cdef class Launcher:
    cdef readonly str name
    cdef readonly tuple params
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
    cdef size_t _handle
    cdef unsigned int _max_threads, _max_shared
    cdef Slot* _slots
    # What the optimiser has learnt of its variants.
    cdef readonly dict _variants

    cdef int _enqueue(self, Queue queue, grid, block, tuple args, shared) except -1
    cdef int _submit(self, Queue queue, Launch* launch, tuple args) except -1
    cdef int _pack(self, Py_ssize_t index, value, unsigned long long* bits) except -1
    cdef ByteAccess _describe(self, Py_ssize_t index, value, Queue queue, unsigned long long* bits)
