from infinirt_core._engine.driver cimport Driver

cdef list _captures
cpdef capture_on_this_thread(Driver driver)
cpdef int admit_outside_captures(str action) except -1
