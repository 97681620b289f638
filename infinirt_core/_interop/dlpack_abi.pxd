from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "dlpack/dlpack.h":
    enum:
        kDLCPU, kDLCUDA, kDLCUDAHost, kDLROCMHost, kDLCUDAManaged
        kDLInt, kDLUInt, kDLFloat, kDLBfloat, kDLBool, kDLComplex, kDLFloat8_e4m3fn, kDLFloat8_e5m2
        READ_ONLY "DLPACK_FLAG_BITMASK_READ_ONLY", IS_COPIED "DLPACK_FLAG_BITMASK_IS_COPIED"

    ctypedef struct DLDevice:
        int32_t device_type, device_id
    ctypedef struct DLDataType:
        uint8_t code, bits
        uint16_t lanes
    ctypedef struct DLPackVersion:
        uint32_t major, minor
    ctypedef struct DLTensor:
        void* data
        DLDevice device
        int32_t ndim
        DLDataType dtype
        long* shape
        long* strides
        uint64_t byte_offset
    ctypedef struct DLManagedTensor:
        DLTensor dl_tensor
        void* manager_ctx
        void (*deleter)(DLManagedTensor*) noexcept nogil
    ctypedef struct DLManagedTensorVersioned:
        DLPackVersion version
        void* manager_ctx
        void (*deleter)(DLManagedTensorVersioned*) noexcept nogil
        uint64_t flags
        DLTensor dl_tensor

ctypedef DLManagedTensor* Legacy
ctypedef DLManagedTensorVersioned* Versioned

cdef extern from "Python.h":
    int Py_IsInitialized() nogil
    int capsule_is_named "PyCapsule_IsValid"(void*, const char*)
    const char* capsule_name "PyCapsule_GetName"(void*)
    void* capsule_pointer "PyCapsule_GetPointer"(void*, const char*)
    object new_capsule "PyCapsule_New"(void*, const char*, void*)
    void release "Py_DecRef"(void*)
