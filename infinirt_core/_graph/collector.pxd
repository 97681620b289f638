# Making a graph creates many objects and no cycles. Collections meanwhile would take longer than that does.
cdef extern from "Python.h":
    # It returns whether the collector was on.
    int pause_collector "PyGC_Disable"()
    int resume_collector "PyGC_Enable"()
    # For a tuple that can be in no cycle.
    void hide_from_collector "PyObject_GC_UnTrack"(object)
