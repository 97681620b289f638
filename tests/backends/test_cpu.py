import ctypes
import os

import numpy as np
import pytest

import infinirt_core as rt
from tests.support import run_script

MEETING = """
#include <time.h>
// Ends only when `count` blocks are running at once, or after five seconds.
extern "C" __global__ void meet(int* arrived, int* met, int count) {
    atomicAdd(arrived, 1);
    for (const time_t start = time(0); atomicAdd(arrived, 0) < count && time(0) < start + 5;) {}
    met[blockIdx.x] = atomicAdd(arrived, 0) >= count;
}"""

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


@needs_two_cores
def test_blocks_run_on_several_cores(cpu):
    meet, met = cpu.compile(MEETING).kernel("meet", rt.InOut, rt.Out, "int32"), cpu.zeros(2, "int32")
    cpu.stream().launch(meet, 2, 1, cpu.zeros(1, "int32"), met, 2)
    assert met.numpy().all()


@needs_two_cores
def test_independent_nodes_run_on_several_cores(cpu):
    # Declaring the counter as In hides it from the optimiser, so that the two nodes can meet.
    meet = cpu.compile(MEETING).kernel("meet", rt.In, rt.Out, "int32")
    stream, arrived, met = cpu.stream(), cpu.zeros(1, "int32"), cpu.zeros(2, "int32")
    with stream.capture() as graph:
        for place in met:
            stream.launch(meet, 1, 1, arrived, place, 2)
    graph.launch(stream)
    assert met.numpy().all()


def test_workers_need_no_gil(cpu):
    source = '#include <unistd.h>\nextern "C" __global__ void late(char* out) { usleep(20000); *out = 1; }'
    flag = cpu.alloc_host(1)
    view = memoryview(flag)
    view[0] = 0
    cpu.stream().launch(cpu.compile(source).kernel("late", rt.Out), 1, 1, flag)
    ctypes.PyDLL(None).usleep(500_000)  # This keeps the GIL.
    assert view[0] == 1


@pytest.mark.parametrize("call", ["__syncthreads()", "__shfl_xor_sync(~0u, 1, 1)", "__ballot_sync(~0u, 1)"])
def test_what_needs_a_gpu_is_refused_by_name(cpu, call):
    with pytest.raises(rt.UnsupportedError, match=call.partition("(")[0]):
        cpu.compile(f'extern "C" __global__ void f() {{ {call}; }}')


def test_such_names_in_comments_and_dead_code_are_harmless(cpu):
    source = '// __syncthreads()\n#ifdef __CUDA_ARCH__\n__syncwarp\n#endif\nextern "C" __global__ void f() {}'
    assert cpu.compile(source).kernel("f").params == ()


def test_a_trap_is_raised_at_the_next_wait(cpu):
    kernel = cpu.compile('extern "C" __global__ void f(int ok) { assert(ok); }').kernel("f", "int32")
    stream = cpu.stream()
    stream.launch(kernel, 4, 4, 0)
    with pytest.raises(rt.DeviceError, match="assert"):
        stream.synchronize()
    assert np.array_equal(cpu.asarray([1]).numpy(), [1])


def test_a_failed_node_stops_its_graph_and_is_raised(cpu):
    source = 'extern "C" __global__ void f(int* count, int ok) { assert(ok); ++*count; }'
    kernel, stream, count = (
        cpu.compile(source).kernel("f", rt.InOut, "int32"),
        cpu.stream(),
        cpu.zeros(1, "int32"),
    )
    with stream.capture() as graph:
        for number in range(1, 6):
            stream.launch(kernel, 1, 1, count, number != 3)
    graph.launch(stream)
    with pytest.raises(rt.DeviceError, match="assert") as raised:
        stream.synchronize()
    assert not isinstance(raised.value, (rt.WaitTimeoutError, rt.OutOfMemoryError, rt.ResourceLimitError))
    assert count.numpy() == 2


def test_without_a_compiler_the_rest_works():
    script = """
    cpu = rt.device("cpu")
    print(cpu.capabilities["compile"].reason, cpu.zeros(2).numpy())
    """
    assert run_script(script, env={"CXX": "absent"}).endswith("name a compiler in CXX [0. 0.]")
