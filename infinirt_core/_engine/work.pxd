cimport cython
from infinirt_core._engine.abi cimport Launch
from infinirt_core._engine.driver cimport Driver, pack
from infinirt_core._engine.lifetimes cimport Owner

cpdef enum:
    READ = 1
    WRITE = 2
    NO_PARAM = -1
    # In `Work.params`, the grid's lengths have this position and the two below it.
    GRID_X = -2


@cython.final
cdef class ByteAccess:
    # What it keeps alive, and counts `offset` from. None for a `Param`, and for another library's address.
    cdef readonly Owner owner
    # Set where it stands for bytes with no known address: a `Param`'s name, or a module, for its variables.
    cdef readonly object symbol
    # The first element, and how far the bytes reach below and above it.
    cdef readonly size_t offset, below, above
    # READ and WRITE, or zero where it only keeps `owner` alive.
    cdef readonly int mode
    # The kernel's parameter that gets its address, or NO_PARAM.
    cdef readonly int param
    # Whether it covers all of its owner's bytes.
    cdef bint is_whole
    # Whether it is the whole allocation of an argument, which a kernel with no declarations may reach.
    cdef readonly bint is_reach
    # Whether it is such a kernel's argument.
    cdef readonly bint may_overrun
    # A strided view's item size, shape and strides. It touches only some of the bytes that it spans.
    cdef readonly tuple layout
    # The type of its elements, as ours or another library's, or None if that is not known.
    cdef readonly object dtype

    cpdef bint may_write(self) noexcept


cdef class Work:
    cdef readonly str label
    # Why its reach is unknown. Empty if `accesses` is all of it.
    cdef readonly str opaque
    cdef readonly tuple accesses
    # The position and name of each argument that is a `Param`.
    cdef readonly tuple params
    # The user's file and line. They are set once a capture has recorded it, and then it never changes.
    cdef readonly str file
    cdef readonly int line

    cpdef op(self)
    cpdef int issue(self, Driver driver, size_t stream) except -1
    cdef int queue_on(self, queue) except -1


cdef class KernelWork(Work):
    # The user's kernel, or None for one of the backend's own.
    cdef readonly object kernel
    # `arguments` and `accesses` stand for its `slots`. Its `kernel` is zero if that was not loaded yet.
    cdef Launch launch
    cdef readonly bytes arguments

    cdef int resolve(self, Launch* launch, unsigned long long* slots) except -1
    cdef int queue_on(self, queue) except -1
    cpdef op(self)
    cpdef int issue(self, Driver driver, size_t stream) except -1


cdef class CopyWork(Work):
    cdef readonly int direction

    cpdef op(self)
    cpdef int issue(self, Driver driver, size_t stream) except -1


cdef class FillWork(Work):
    cdef readonly int byte

    cpdef op(self)
    cpdef int issue(self, Driver driver, size_t stream) except -1


cdef inline size_t access_address(ByteAccess access) noexcept:
    return access.offset if access.owner is None else access.owner.address + access.offset


cdef inline size_t access_low(ByteAccess access) noexcept:
    return access_address(access) - access.below


cdef inline size_t access_high(ByteAccess access) noexcept:
    return access_address(access) + access.above


cdef inline bint touches_memory(ByteAccess access) noexcept:
    return access.mode != 0 and access.symbol is None and access.above != 0


cdef inline size_t grid_blocks(KernelWork work) noexcept:
    return <size_t>work.launch.grid[0] * work.launch.grid[1] * work.launch.grid[2]


cdef inline unsigned int block_threads(KernelWork work) noexcept:
    return work.launch.block[0] * work.launch.block[1] * work.launch.block[2]


cpdef ByteAccess symbolic_access(Owner owner, symbol, int mode, int param)
cdef KernelWork kernel_work(object kernel, str label, Launch* launch, tuple accesses)
cpdef CopyWork copy_work(ByteAccess dst, ByteAccess src, int direction)
cpdef FillWork fill_work(ByteAccess dst, int byte)
