# What `NativeCalls.launch_ex` takes: CUDA's CUlaunchConfig and CUlaunchAttribute.
cdef enum:
    COOPERATIVE = 2
    CLUSTER_DIMENSION = 4

cdef struct LaunchAttribute:
    unsigned int id, padding
    unsigned int value[16]

ctypedef LaunchAttribute LaunchAttributes[2]

cdef struct LaunchConfig:
    unsigned int grid[3]
    unsigned int block[3]
    unsigned int shared
    size_t stream
    LaunchAttribute* attributes
    unsigned int attribute_count
