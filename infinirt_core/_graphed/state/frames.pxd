from cpython.object cimport PyObject

# The running frame's variables and stack, for which Python has no public calls.
cdef extern from *:
    """
    #include "frameobject.h"
    #if PY_VERSION_HEX < 0x030B0000
    #define infinirt_frame() (PyThreadState_Get()->frame)
    #define infinirt_variables(frame) (((PyFrameObject*)(frame))->f_localsplus)
    #define infinirt_function(frame) NULL
    #define infinirt_height(frame) \
        (((PyFrameObject*)(frame))->f_valuestack - infinirt_variables(frame) + ((PyFrameObject*)(frame))->f_stackdepth)
    #define PyFrame_GetLasti(frame) (2 * (frame)->f_lasti)
    #else
    #ifndef Py_BUILD_CORE
    #define Py_BUILD_CORE 1
    #endif
    #if PY_VERSION_HEX < 0x030E0000
    #include "internal/pycore_frame.h"
    #else
    #include "internal/pycore_interpframe_structs.h"
    #endif
    #define infinirt_variables(frame) (((_PyInterpreterFrame*)(frame))->localsplus)
    #if PY_VERSION_HEX < 0x030D0000
    #define infinirt_frame() (PyThreadState_Get()->cframe->current_frame)
    #else
    #define infinirt_frame() (PyThreadState_Get()->current_frame)
    #endif
    #if PY_VERSION_HEX < 0x030C0000
    #define infinirt_function(frame) ((PyObject*)((_PyInterpreterFrame*)(frame))->f_func)
    #else
    #define infinirt_function(frame) infinirt_object(((_PyInterpreterFrame*)(frame))->f_funcobj)
    #endif
    #if PY_VERSION_HEX < 0x030E0000
    #define infinirt_height(frame) (((_PyInterpreterFrame*)(frame))->stacktop)
    #else
    #define infinirt_height(frame) (((_PyInterpreterFrame*)(frame))->stackpointer - infinirt_variables(frame))
    #endif
    #endif
    #if PY_VERSION_HEX < 0x030E0000
    #define infinirt_object(slot) (slot)
    #else
    #define infinirt_object(slot) ((PyObject*)(((slot).bits & 3) == 3 ? 0 : (slot).bits & ~(uintptr_t)3))
    #endif
    #define infinirt_slot(frame, place) infinirt_object(infinirt_variables(frame)[place])
    #define infinirt_tracer() ((void*)PyThreadState_Get()->c_tracefunc)
    #define infinirt_tracer_argument() (PyThreadState_Get()->c_traceobj)
    #define infinirt_set_tracer(function, argument) PyEval_SetTrace((Py_tracefunc)(function), argument)
    #define infinirt_call_tracer(function, argument, frame, event, value) \
        ((Py_tracefunc)(function))(argument, (PyFrameObject*)(frame), event, value)
    #define infinirt_offset(frame) PyFrame_GetLasti((PyFrameObject*)(frame))
    #define infinirt_code(frame) ((PyObject*)PyFrame_GetCode((PyFrameObject*)(frame)))
    """
    void* running_frame "infinirt_frame"()
    # A variable, or past those a value on the stack. It is NULL if empty.
    PyObject* slot_of "infinirt_slot"(void*, int)
    # How many slots are in use. Python 3.12 and 3.13 do not keep it up to date.
    int height_of "infinirt_height"(void*)
    # The frame's function, or NULL in Python 3.10.
    PyObject* function_of "infinirt_function"(void*)

    # These are for `sys.settrace`'s C side, before Python 3.12.
    void* current_tracer "infinirt_tracer"()
    PyObject* current_tracer_argument "infinirt_tracer_argument"()
    void set_tracer "infinirt_set_tracer"(void*, PyObject*)
    int call_tracer "infinirt_call_tracer"(void*, PyObject*, object, int, PyObject*) except -1
    int offset_in "infinirt_offset"(object)
    object code_in "infinirt_code"(object)

cdef extern from "Python.h":
    PyObject* running_globals "PyEval_GetGlobals"()
    PyObject* running_builtins "PyEval_GetBuiltins"()
    enum:
        CALL_EVENT "PyTrace_CALL"
        RETURN_EVENT "PyTrace_RETURN"
        OPCODE_EVENT "PyTrace_OPCODE"
