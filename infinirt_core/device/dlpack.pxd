# The layouts of DLPack 1.x.
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.memory cimport Memory, borrow
from infinirt_core.device.queue cimport Queue, _captures, admit_outside_captures, current_observers
from infinirt_core.device.tensor cimport TensorView

cdef struct Tensor:
    size_t data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    long long* shape
    long long* strides
    uint64_t byte_offset

ctypedef void (*Deleter)(void*) noexcept nogil

cdef struct Legacy:
    Tensor tensor
    void* context
    Deleter deleter

cdef struct Versioned:
    uint32_t major, minor
    void* context
    Deleter deleter
    uint64_t flags
    Tensor tensor

cdef extern from "Python.h":
    int Py_IsInitialized() nogil
    int capsule_is_named "PyCapsule_IsValid"(void*, const char*)
    void* capsule_pointer "PyCapsule_GetPointer"(void*, const char*)
    object new_capsule "PyCapsule_New"(void*, const char*, void*)
    void release "Py_DecRef"(void*)
