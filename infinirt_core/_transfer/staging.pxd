from infinirt_core._engine.queue cimport Queue
from infinirt_core._memory.allocator cimport Allocator, Block
from infinirt_core._memory.region cimport Region, address_of

cpdef upload(Allocator pinned, Queue queue, Region dst, size_t host, pieces)
cpdef download(Allocator pinned, Queue queue, Region src, size_t host, pieces)
cpdef size_t piece_bytes(size_t nbytes) noexcept
