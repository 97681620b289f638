cimport cython
from infinirt_core._graphed.lookup cimport Lookup

cdef extern from *:
    """
    #define infinirt_copy_call_slot(to, from) (((PyTypeObject*)(to))->tp_call = ((PyTypeObject*)(from))->tp_call)
    #define infinirt_are_frames_intercepted() \
        (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault)
    """
    # Whether a frame evaluator other than the interpreter's is installed, as Dynamo's is in a compiled call.
    bint are_frames_intercepted "infinirt_are_frames_intercepted"()
    void copy_call_slot "infinirt_copy_call_slot"(object, object)


@cython.final
cdef class GraphedMethod:
    cdef readonly object __func__, __self__
    cdef object __weakref__


cdef class Bindable:
    cdef public Lookup _engine
