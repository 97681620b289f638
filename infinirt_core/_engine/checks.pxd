cpdef long long as_int(value, str what, long long lowest, long long highest) except? -1
cpdef long long as_size(value, str what) except -1
cpdef int wrong_type(value, str what, str expected) except -1
cpdef object as_lengths(value)
cpdef double deadline_after(timeout) except? -1
