"""The numbers and structures of CUDA's driver API that the plugin uses, under CUDA's names.

cuda-bindings has them all, but it is slow to import, and its version chooses other libraries' CUDA. A test
compares the two.
"""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int, c_size_t, c_ubyte, c_uint, c_void_p

CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_STUB_LIBRARY = 34
CUDA_ERROR_NO_DEVICE = 100
CUDA_ERROR_INVALID_IMAGE = 200
CUDA_ERROR_NO_BINARY_FOR_GPU = 209
CUDA_ERROR_ECC_UNCORRECTABLE = 214
CUDA_ERROR_INVALID_PTX = 218
CUDA_ERROR_JIT_COMPILER_NOT_FOUND = 221
CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
CUDA_ERROR_JIT_COMPILATION_DISABLED = 223
CUDA_ERROR_INVALID_SOURCE = 300
CUDA_ERROR_NOT_READY = 600
CUDA_ERROR_ILLEGAL_ADDRESS = 700
CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
CUDA_ERROR_LAUNCH_TIMEOUT = 702
CUDA_ERROR_CONTEXT_IS_DESTROYED = 709
CUDA_ERROR_ASSERT = 710
CUDA_ERROR_HARDWARE_STACK_ERROR = 714
CUDA_ERROR_LAUNCH_FAILED = 719
CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE = 720
CUDA_ERROR_NOT_SUPPORTED = 801
CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD = 908
CUDA_ERROR_INVALID_CLUSTER_SIZE = 912

CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3
CU_FUNC_ATTRIBUTE_NUM_REGS = 4
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9
CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
CU_POINTER_ATTRIBUTE_IS_MANAGED = 8
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_MEMORYTYPE_HOST = 1
CU_MEMORYTYPE_DEVICE = 2
CU_MEMORYTYPE_UNIFIED = 4
CU_STREAM_NON_BLOCKING = 1
CU_EVENT_DISABLE_TIMING = 2
CU_IPC_HANDLE_SIZE = 64
CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
CU_JIT_ERROR_LOG_BUFFER = 5
CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6
CU_JIT_INPUT_PTX = 1
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT = 1
CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT = 2
CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
CU_GRAPH_USER_OBJECT_MOVE = 1

CU_GRAPH_NODE_TYPE_KERNEL = 0
CU_GRAPH_NODE_TYPE_MEMCPY = 1
CU_GRAPH_NODE_TYPE_MEMSET = 2
CU_GRAPH_NODE_TYPE_EMPTY = 5
CU_GRAPH_NODE_TYPE_WAIT_EVENT = 6
CU_GRAPH_NODE_TYPE_EVENT_RECORD = 7
CU_GRAPH_NODE_TYPE_MEM_ALLOC = 10
CU_GRAPH_NODE_TYPE_MEM_FREE = 11
CU_GRAPH_NODE_TYPE_CONDITIONAL = 13
CU_GRAPH_COND_TYPE_IF = 0
CU_GRAPH_COND_TYPE_WHILE = 1
CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1
CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CUDA_KERNEL_NODE_PARAMS(Structure):
    _fields_ = (
        ("func", c_size_t),
        *_fields(c_uint, "gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes"),
        *_fields(c_size_t, "kernelParams extra kern ctx"),
    )


class CUlaunchAttribute(Structure):
    _fields_ = (("id", c_int), ("value", c_size_t * 8))


class CUlaunchConfig(Structure):
    _fields_ = (
        *_fields(c_uint, "gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes"),
        *_fields(c_size_t, "hStream attrs"),
        ("numAttrs", c_uint),
    )


class CUDA_MEMCPY3D(Structure):
    _fields_ = (
        *_fields(c_size_t, "srcXInBytes srcY srcZ srcLOD"),
        ("srcMemoryType", c_int),
        *_fields(
            c_size_t, "srcHost srcDevice srcArray reserved0 srcPitch srcHeight dstXInBytes dstY dstZ dstLOD"
        ),
        ("dstMemoryType", c_int),
        *_fields(
            c_size_t, "dstHost dstDevice dstArray reserved1 dstPitch dstHeight WidthInBytes Height Depth"
        ),
    )


class CUDA_MEMSET_NODE_PARAMS(Structure):
    _fields_ = (
        *_fields(c_size_t, "dst pitch"),
        *_fields(c_uint, "value elementSize"),
        *_fields(c_size_t, "width height"),
    )


class CUDA_HOST_NODE_PARAMS(Structure):
    _fields_ = _fields(c_void_p, "fn userData")


class CUDA_CONDITIONAL_NODE_PARAMS(Structure):
    _fields_ = (
        ("handle", c_size_t),
        *_fields(c_uint, "type size"),
        ("phGraph_out", POINTER(c_size_t)),
        ("ctx", c_size_t),
    )


class CUipcMemHandle(Structure):
    _fields_ = (("reserved", c_ubyte * CU_IPC_HANDLE_SIZE),)


class CUgraphEdgeData(Structure):
    _fields_ = (*_fields(c_ubyte, "from_port to_port type"), ("reserved", c_ubyte * 5))
