cimport cython
from infinirt_core._graphed.state.guards cimport Guard, Node, Owned, Read, Via, fetch, path_to
from infinirt_core._graphed.state.kinds cimport Kind, has_attributes, id_of, is_constant, is_same, kind_of, native_base
from infinirt_core._graphed.state.reads cimport Depth, Reads


cdef class Effects(Reads):
    # The function that undoes each write, in the order of the writes.
    cdef list undoing
    # Whether the call filled a cache, or did something else that its next run need not.
    cdef readonly bint has_set_up
    # Whether the call wrote to a container or an object, in its state or among its arguments.
    cdef readonly bint has_written
    # Whether a change may have stored an array, or cannot be taken back.
    cdef readonly bint is_change_lasting
    # Whether the call changed more than flags, such as one that marks a first call.
    cdef readonly bint has_changed_values

    cdef int before_write(self, Node node, step) except -1
    cdef int write_place(self, Node node, Via via, key, label, step, store) except -1
    cdef int write_attribute(self, value, name) except -1
    cdef int write_variable(self, Node holder, Via via, key, name) except -1
    cdef int write_item(self, value, key) except -1
    cdef int write_whole(self, value) except -1
    cpdef object refer_to(self, value)
    cdef int find_change(self) except -1
