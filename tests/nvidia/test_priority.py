import ctypes


def test_a_high_priority_stream_has_a_lower_number(gpu):
    def priority_of(stream):
        found = ctypes.c_int()
        assert not ctypes.CDLL("libcuda.so.1").cuStreamGetPriority(
            ctypes.c_void_p(stream.handle), ctypes.byref(found)
        )
        return found.value

    gpu.stream(high_priority=True).close()  # It must not be handed out again as an ordinary one.
    gpu.synchronize()
    assert priority_of(gpu.stream(high_priority=True)) < priority_of(gpu.stream()) == 0
