from infinirt_core._interop.dlpack_abi cimport DLManagedTensorVersioned, DLPackVersion, DLTensor

cdef extern from "dlpack/dlpack.h":
    ctypedef struct DLPackExchangeAPIHeader:
        DLPackVersion version
    ctypedef struct DLPackExchangeAPI:
        DLPackExchangeAPIHeader header
        int (*managed_tensor_from_py_object_no_sync)(void*, DLManagedTensorVersioned**) except -1
        int (*dltensor_from_py_object_no_sync)(void*, DLTensor*) except -1


cdef DLPackExchangeAPI* exchange_of(kind) except? NULL
