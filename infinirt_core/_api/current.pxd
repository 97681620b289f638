from infinirt_core._api.device_calls cimport DeviceCalls

cdef object _choice
cpdef DeviceCalls current_device()
