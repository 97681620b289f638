cdef extern from "frameobject.h":
    ctypedef struct PyFrameObject
    PyFrameObject* current_frame "PyEval_GetFrame"()
    object code_of "(PyObject*)PyFrame_GetCode"(PyFrameObject*)
    int line_of "PyFrame_GetLineNumber"(PyFrameObject*)

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetLasti(frame) ((frame)->f_lasti)
    #endif
    """
    int instruction_of "PyFrame_GetLasti"(PyFrameObject*)

cdef enum:
    KNOWN_LINES = 32

cdef struct KnownLine:
    int instruction, line

ctypedef KnownLine KnownLines[KNOWN_LINES]

cdef str locate_caller(int* line)
