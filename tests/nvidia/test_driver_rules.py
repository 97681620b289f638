"""The driver's rules, which the stand-in must share with the real one. No call goes through the core."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from cuda.bindings.driver import CUresult
from infinirt_nvidia import abi
from infinirt_nvidia.graph.read import EARLY_EDGE, edges_of, nodes_of

from tests.nvidia.raw import (
    GLOBAL,
    RELAXED,
    THREAD_LOCAL,
    axpy_ptx,
    capturing,
    handles,
    launch_axpy,
    load_axpy,
    new_stream,
)
from tests.support import compiled_for
from tests.vendors.standins.nvidia import MACHINE_VARIABLE

BYTES = 2 << 20
LEGACY_STREAM, BLOCKING = 0, 0
libc = ctypes.CDLL(None)


def only_on_the_stand_in(reason):
    return pytest.mark.skipif(MACHINE_VARIABLE not in os.environ, reason=reason)


def named(status):
    return CUresult(status).name.removeprefix("CUDA_").removeprefix("ERROR_").removeprefix("STREAM_CAPTURE_")


def answer(cuda, call, *arguments):
    return named(cuda.status(call, *arguments))


def answer_to_get(cuda, call, *arguments):
    return answer(cuda, call, ctypes.byref(ctypes.c_uint64()), *arguments)


def architecture(cuda):
    major, minor = (cuda.get("cuDeviceGetAttribute", attribute, 0) for attribute in (75, 76))
    return 10 * major + minor


@pytest.fixture
def memory(cuda):
    yield (address := cuda.get("cuMemAlloc_v2", BYTES))
    cuda.call("cuCtxSynchronize")
    cuda.call("cuMemFree_v2", address)


@pytest.fixture
def stream(cuda):
    return new_stream(cuda)


def fill(cuda, address, stream, byte=0, count=8):
    return answer(cuda, "cuMemsetD8Async", address, byte, count, stream)


def first_byte(cuda, address, stream):
    found = ctypes.c_ubyte()
    cuda.call("cuMemcpyDtoHAsync_v2", ctypes.byref(found), address, 1, stream)
    cuda.call("cuStreamSynchronize", stream)
    return found.value


def recorded(cuda, stream, flags=abi.CU_EVENT_DISABLE_TIMING):
    cuda.call("cuEventRecord", event := cuda.get("cuEventCreate", flags), stream)
    return event


def follow(cuda, stream, earlier):
    return answer(cuda, "cuStreamWaitEvent", stream, recorded(cuda, earlier), 0)


@contextmanager
def held(cuda, stream):
    semaphore = ctypes.create_string_buffer(32)
    libc.sem_init(semaphore, 0, 0)
    cuda.call("cuLaunchHostFunc", stream, ctypes.cast(libc.sem_wait, ctypes.c_void_p), semaphore)
    try:
        yield
    finally:
        libc.sem_post(semaphore)
        cuda.call("cuStreamSynchronize", stream)


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


# Contexts and memory.


@pytest.mark.parametrize(
    ("call", "argument"), [("cuMemAlloc_v2", 8), ("cuEventCreate", 0), ("cuStreamCreate", 0)]
)
def test_a_thread_with_no_context_makes_nothing(cuda, call, argument):
    assert on_a_new_thread(lambda: answer_to_get(cuda, call, argument)) == "INVALID_CONTEXT"


def test_an_event_is_recorded_only_in_its_context_and_awaited_in_any(cuda, stream):
    event, context = recorded(cuda, stream), cuda.get("cuCtxCreate_v2", 0, 0)
    try:
        other = new_stream(cuda)
        assert answer(cuda, "cuEventRecord", event, other) == "INVALID_HANDLE"
        assert answer(cuda, "cuStreamWaitEvent", other, event, 0) == "SUCCESS"
    finally:
        cuda.call("cuCtxDestroy_v2", context)


@only_on_the_stand_in("the real driver may crash")
@pytest.mark.parametrize(
    ("make", "destroy", "use", "expected"),
    [
        ("cuStreamCreate", "cuStreamDestroy_v2", "cuStreamQuery", "INVALID_HANDLE"),
        ("cuEventCreate", "cuEventDestroy_v2", "cuEventQuery", "INVALID_HANDLE"),
        ("cuGraphCreate", "cuGraphDestroy", "cuGraphDestroy", "INVALID_VALUE"),
    ],
)
def test_a_destroyed_handle_is_refused(cuda, make, destroy, use, expected):
    cuda.call(destroy, handle := cuda.get(make, 0))
    assert answer(cuda, use, handle) == expected


def test_memory_is_freed_once_and_from_its_start(cuda):
    address = cuda.get("cuMemAlloc_v2", BYTES)
    answers = [answer(cuda, "cuMemFree_v2", each) for each in (address + 256, address, address)]
    assert answers == ["INVALID_VALUE", "SUCCESS", "INVALID_VALUE"]


def test_no_more_is_allocated_than_the_device_has(cuda):
    _, total = cuda.get_pair("cuMemGetInfo_v2")
    assert answer_to_get(cuda, "cuMemAlloc_v2", total + BYTES) == "OUT_OF_MEMORY"


def test_a_range_must_end_in_its_allocation(cuda, memory, stream):
    last = memory + BYTES - 8
    assert [fill(cuda, last, stream, count=count) for count in (8, 9)] == ["SUCCESS", "INVALID_VALUE"]
    assert answer(cuda, "cuMemcpyDtoDAsync_v2", memory, last, 9, stream) == "INVALID_VALUE"


def test_a_time_needs_two_timing_events_that_were_reached(cuda, stream):
    start, untimed = recorded(cuda, stream, 0), recorded(cuda, stream)
    with held(cuda, stream):
        end = recorded(cuda, stream, 0)
        assert answer_to_get(cuda, "cuEventElapsedTime", start, end) == "NOT_READY"
    assert answer_to_get(cuda, "cuEventElapsedTime", start, end) == "SUCCESS"
    assert answer_to_get(cuda, "cuEventElapsedTime", start, untimed) == "INVALID_HANDLE"


def test_the_legacy_stream_waits_for_blocking_streams_only(cuda, memory, stream):
    fill(cuda, memory, LEGACY_STREAM)  # A first fill may load code, and so wait for every stream.
    with held(cuda, stream):
        assert fill(cuda, memory, LEGACY_STREAM, 1) == "SUCCESS"
        assert answer(cuda, "cuEventSynchronize", recorded(cuda, LEGACY_STREAM)) == "SUCCESS"
    with held(cuda, new_stream(cuda, BLOCKING)):
        event = recorded(cuda, LEGACY_STREAM)
        libc.usleep(20_000)
        assert answer(cuda, "cuEventQuery", event) == "NOT_READY"


# Capture.


def test_captured_work_runs_only_at_a_launch_and_keeps_its_forks(cuda, memory, stream):
    side = new_stream(cuda)
    fill(cuda, memory, stream, 1)
    with capturing(cuda, stream) as ended:
        fill(cuda, memory, stream, 2)
        follow(cuda, side, stream)
        fill(cuda, memory + 8, side)
        fill(cuda, memory + 16, stream)
        follow(cuda, stream, side)
        fill(cuda, memory, stream, 3)
    assert (len(nodes_of(cuda, ended.graph)), len(edges_of(cuda, ended.graph))) == (4, 4)
    assert first_byte(cuda, memory, stream) == 1
    cuda.call("cuGraphLaunch", cuda.get("cuGraphInstantiateWithFlags", ended.graph, 0), stream)
    assert first_byte(cuda, memory, stream) == 3


def test_a_fork_must_be_joined(cuda, memory, stream):
    with capturing(cuda, stream) as ended:
        follow(cuda, side := new_stream(cuda), stream)
        fill(cuda, memory, side)
    assert named(ended.status) == "UNJOINED"


def test_a_capture_cannot_follow_work_outside_it(cuda, stream):
    with held(cuda, side := new_stream(cuda)):
        event = recorded(cuda, side)
        with capturing(cuda, stream):
            assert answer(cuda, "cuStreamWaitEvent", stream, event, 0) == "ISOLATION"


def test_two_captures_do_not_merge(cuda, memory, stream):
    with capturing(cuda, stream), capturing(cuda, side := new_stream(cuda)):
        fill(cuda, memory, side)
        assert follow(cuda, stream, side) == "MERGE"


@pytest.mark.parametrize("call", ["cuStreamSynchronize", "cuStreamQuery", "cuCtxSynchronize", "cuEventQuery"])
def test_asking_after_captured_work_spoils_the_capture(cuda, memory, stream, call):
    with capturing(cuda, stream) as ended:
        fill(cuda, memory, stream)
        arguments = {"cuCtxSynchronize": [], "cuEventQuery": [recorded(cuda, stream)]}.get(call, [stream])
        assert answer(cuda, call, *arguments) == ("CAPTURED_EVENT" if "Event" in call else "UNSUPPORTED")
        assert fill(cuda, memory, stream) == "INVALIDATED"
    assert (named(ended.status), ended.graph) == ("INVALIDATED", 0)


def test_the_legacy_stream_is_never_captured(cuda):
    assert answer(cuda, "cuStreamBeginCapture_v2", LEGACY_STREAM, RELAXED) == "UNSUPPORTED"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(BLOCKING, ("IMPLICIT", "INVALIDATED")), (abi.CU_STREAM_NON_BLOCKING, ("SUCCESS",) * 2)],
)
def test_the_legacy_stream_spoils_a_blocking_streams_capture(cuda, memory, flags, expected):
    with capturing(cuda, new_stream(cuda, flags)) as ended:
        filled = fill(cuda, memory, LEGACY_STREAM)
    assert (filled, named(ended.status)) == expected


@pytest.mark.parametrize(
    ("mode", "is_same_thread", "is_allowed"),
    [
        (GLOBAL, True, False),
        (GLOBAL, False, False),
        (THREAD_LOCAL, True, False),
        (THREAD_LOCAL, False, True),
        (RELAXED, True, True),
    ],
)
def test_a_captures_mode_says_who_may_allocate(cuda, stream, mode, is_same_thread, is_allowed):
    context = cuda.get("cuCtxGetCurrent")

    def allocate():
        cuda.call("cuCtxSetCurrent", context)
        return answer_to_get(cuda, "cuMemAlloc_v2", 8)

    with capturing(cuda, stream, mode) as ended:
        allocated = allocate() if is_same_thread else on_a_new_thread(allocate)
    assert (allocated, named(ended.status)) == (
        ("SUCCESS",) * 2 if is_allowed else ("UNSUPPORTED", "INVALIDATED")
    )


# Graphs.


def empty_nodes(cuda, count):
    graph = cuda.get("cuGraphCreate", 0)
    return graph, [cuda.get("cuGraphAddEmptyNode", graph, None, 0) for _ in range(count)]


def add_edge(cuda, graph, earlier, later):
    return answer(cuda, "cuGraphAddDependencies", graph, handles(earlier), handles(later), 1)


def test_an_edge_is_added_once_and_within_a_graph(cuda):
    (graph, (first, second)), (_, (stranger,)) = empty_nodes(cuda, 2), empty_nodes(cuda, 1)
    answers = [add_edge(cuda, graph, first, later) for later in (second, second, stranger)]
    assert answers == ["SUCCESS", "INVALID_VALUE", "INVALID_VALUE"]


def test_a_cycle_is_never_instantiated(cuda):
    graph, nodes = empty_nodes(cuda, 3)
    answers = [add_edge(cuda, graph, nodes[place - 1], nodes[place]) for place in range(3)]
    assert "INVALID_VALUE" in [*answers, answer_to_get(cuda, "cuGraphInstantiateWithFlags", graph, 0)]


def fill_and_two_kernels(cuda, memory, stream):
    function = load_axpy(cuda)
    with capturing(cuda, stream) as ended:
        fill(cuda, memory, stream)
        for _ in range(2):
            launch_axpy(cuda, function, stream, memory, memory, 1, 1)
    return ended.graph, nodes_of(cuda, ended.graph)


def make_programmatic(cuda, graph, earlier, later):
    ends = handles(earlier), handles(later)
    cuda.call("cuGraphRemoveDependencies", graph, *ends, 1)
    return answer(cuda, "cuGraphAddDependencies_v2", graph, *ends, handles(EARLY_EDGE), 1)


def test_a_programmatic_edge_joins_kernels_and_no_old_call_hides_it(cuda, memory, stream):
    if architecture(cuda) < 90 or cuda.version < 12030:
        pytest.skip("it needs Hopper, and CUDA 12.3")
    graph, (filled, first, second) = fill_and_two_kernels(cuda, memory, stream)
    assert make_programmatic(cuda, graph, filled, first) == "INVALID_VALUE"
    assert make_programmatic(cuda, graph, first, second) == "SUCCESS"
    assert edges_of(cuda, graph) == {(first, second): EARLY_EDGE}
    assert answer(cuda, "cuGraphGetEdges", graph, handles(0), handles(0), handles(1)) == "LOSSY_QUERY"


@only_on_the_stand_in("no card before Hopper has been asked")
def test_a_programmatic_edge_needs_hopper(cuda, memory, stream):
    if cuda.version < 12030:
        pytest.skip("it needs CUDA 12.3")
    graph, (_, *kernels) = fill_and_two_kernels(cuda, memory, stream)
    assert (make_programmatic(cuda, graph, *kernels) == "SUCCESS") == (architecture(cuda) >= 90)


# Code, and versions.


def test_a_launch_is_refused_beyond_the_largest_block(cuda, memory, stream):
    assert named(launch_axpy(cuda, load_axpy(cuda), stream, memory, memory, 1, 1025)) == "INVALID_VALUE"


def test_ptx_of_a_later_version_or_architecture_is_refused(cuda):
    assert (
        answer_to_get(cuda, "cuModuleLoadData", axpy_ptx(f"{cuda.version // 1000 - 3}.0"))
        == "UNSUPPORTED_PTX_VERSION"
    )
    if architecture(cuda) < 90:
        assert answer_to_get(cuda, "cuModuleLoadData", axpy_ptx("7.8", 90)) == "INVALID_PTX"


def test_a_cubin_of_an_earlier_architecture_is_refused(cuda):
    cubin = compiled_for(75, "__global__ void nothing() {}")["CUBIN"]
    assert answer_to_get(cuda, "cuModuleLoadData", cubin) in ("NO_BINARY_FOR_GPU", "INVALID_IMAGE")


@pytest.mark.parametrize(
    ("symbol", "since"),
    [("cuGraphAddKernelNode_v2", 12000), ("cuGraphAddDependencies_v2", 12030), ("cuFuncGetParamInfo", 12040)],
)
def test_a_symbol_exists_from_the_version_that_added_it(cuda, symbol, since):
    assert cuda.has(symbol) == (cuda.version >= since)
