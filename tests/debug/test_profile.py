import threading

import pytest

import infinirt_core as rt

SOURCE = """
__global__ void slow(const unsigned* from, unsigned* to, int rounds) {
    unsigned value = *from;
    for (int i = 0; i < rounds; ++i) value = value * value + i;
    *to = value;
}
__global__ void count(int* x) { ++*x; }"""


@pytest.fixture(scope="session")
def slow(device):
    return device.compile(SOURCE).kernel("slow", rt.In, rt.Out, "int32")


@pytest.fixture(scope="session")
def count(device):
    return device.compile(SOURCE).kernel("count")


@pytest.fixture
def diamond(device, stream, slow):
    """Two short nodes beside a long one, between a first and a last."""
    x = device.zeros(6, "uint32")
    with stream.capture() as graph:
        stream.fill(x[:1], 1)
        with rt.label("short\n"):
            stream.launch(slow, 1, 1, x[:1], x[1:2], 100_000)
            stream.launch(slow, 1, 1, x[1:2], x[2:3], 100_000)
        with rt.label("long"):
            stream.launch(slow, 1, 1, x[:1], x[3:4], 1_000_000)
        stream.copy(x[4:], x[2:4])
    return graph


def test_the_critical_path_goes_by_time_and_true_dependencies(diamond):
    profile = diamond.profile()
    assert [node.index for node in profile.critical_path] == [0, 3, 4]
    assert 4 < profile.microseconds[3] / profile.microseconds[1] < 25
    assert profile.runs == 5 and profile.replay_microseconds > profile.microseconds[3] / 2


def test_the_table_and_the_drawing_show_times_and_the_path(diamond):
    profile = diamond.profile(runs=3)
    slowest = f"{profile.microseconds[3]:.1f}"
    first_row = str(profile).splitlines()[3].split()
    assert first_row[0] == slowest and first_row[3:7] == ["1", "node", "3", "(long:"]
    by_label = [row.split()[-1] for row in profile.table(" Label").splitlines()[3:]]
    assert by_label == ["long", "short?", "label)"]
    assert profile.table("name", rows=1).endswith("slow\nand 2 more rows")
    with pytest.raises(rt.ArgumentError, match="node, name, label"):
        profile.table("kernel")
    red = [line.split("[")[0].strip() for line in profile.draw().dot().splitlines() if "penwidth" in line]
    assert red == ["n0", "n3", "n0 -> n3", "n4", "n3 -> n4"]
    assert f"{slowest} µs" in profile.draw().svg() and profile.draw().svg().count("stroke-width") == 5


def test_it_counts_as_one_launch(device, stream, count):
    fixed, given = device.zeros(3, "int32"), device.zeros(3, "int32")
    with stream.capture() as graph:
        stream.launch(count, 1, 1, fixed[1:])
        stream.launch(count, 1, 1, rt.Param("x"))
        stream.launch(count, 1, 1, temporary := device.zeros(1, "int32"))
        stream.copy(fixed[2:], temporary)
    assert graph.profile(x=given[2:]).runs == 5
    assert (fixed.numpy().tolist(), given.numpy().tolist()) == ([0, 1, 1], [0, 0, 1])
    graph.profile(stream, x=fixed[1:])
    assert fixed.numpy()[1] == 3


@pytest.mark.parametrize(
    "cause", ["host function", "eager segment", "conditional", "raw address", "watching"]
)
def test_what_cannot_be_undone_runs_once(device, stream, count, cause):
    x, flag, calls = device.zeros(1, "int32"), device.asarray([1], "int32"), []
    unknown = device.compile(SOURCE).kernel("count", rt.Ptr)
    with stream.capture() as graph:
        stream.launch(count, 1, 1, x)
        {
            "host function": lambda: stream.call(calls.append, 1, reads=x),
            "eager segment": lambda: stream.eager(calls.append),
            "conditional": lambda: stream.run_if(flag, lambda body: body.launch(count, 1, 1, flag)),
            "raw address": lambda: stream.launch(unknown, 1, 1, flag.ptr),
            "watching": lambda: stream.copy(device.alloc_shared(4), x),
        }[cause]()
    profile = graph.profile()
    assert (profile.runs, profile.replay_microseconds, len(profile.microseconds)) == (1, None, 2)
    assert "timed once, since node 1" in str(profile) and cause in str(profile)
    assert x.numpy()[0] == 1 and len(calls) + flag.numpy()[0] - 1 == (cause != "watching")


def test_pinned_memory_may_be_written_again_but_is_never_put_back(device, stream, count):
    x, pinned = device.zeros(1, "int32"), device.alloc_host(4)
    with stream.capture() as downloading:
        stream.launch(count, 1, 1, x)
        stream.copy(pinned, x)
    with stream.capture() as updating:
        stream.copy(x, pinned)
        downloading.launch(stream)
    assert (downloading.profile().runs, updating.profile().runs) == (5, 1)
    assert pinned.numpy().tolist() == [2, 0, 0, 0]


def test_it_runs_once_where_there_is_no_room_for_a_copy(device, stream, count):
    device.trim()
    x = device.zeros(
        (8 << 20) + device.memory_stats().cached // 4, "int32"
    )  # More than the cache could give.
    with stream.capture() as graph:
        stream.launch(count, 1, 1, x)
    device.set_memory_limit(device.memory_stats().in_use + device.memory_stats().cached + (8 << 20))
    try:
        assert "no room" in str(graph.profile())
    finally:
        device.set_memory_limit(None)
    assert x.numpy()[0] == 1


def test_other_threads_replays_are_left_alone(device, stream, other, count):
    x, done, launches = device.zeros(1, "int32"), threading.Event(), []
    with stream.capture() as graph:
        stream.launch(count, 1, 1, x)

    def launch():
        while not done.is_set():
            launches.append(graph.launch(other))
            other.synchronize()

    (thread := threading.Thread(target=launch)).start()
    try:
        for _ in range(10):
            graph.profile(stream)
    finally:
        done.set()
        thread.join()
    assert x.numpy()[0] == len(launches) + 10


def test_odd_graphs_and_places(device, stream):
    with stream.capture() as empty:
        pass
    assert empty.profile().critical_path == () and "0 nodes" in str(empty.profile())
    with pytest.raises(rt.CaptureError, match="profiling a graph"), stream.capture():
        empty.profile()
    with rt.checking(), device.stream() as own:
        x, y = device.empty(4), device.empty(4)
        with own.capture() as graph:
            own.fill(x, 0)
            own.call(int)
        own.close()
        graph.profile()
        device.default_stream.copy(y, x)


def test_a_graphed_function_is_profiled_for_one_call(device, stream, count):
    total, start, end = device.zeros(1, "int32"), device.event(timing=True), device.event(timing=True)

    @rt.graphed(buckets=[4])
    def step(stream, x):
        stream.record(start)
        with rt.label("count"):
            stream.launch(count, 1, 1, total)
            stream.launch(count, 1, 1, x)
        stream.record(end)

    x = device.zeros(3, "int32")
    for calls in (1, 2):
        profile = step.profile(stream, x)
        assert total.numpy()[0] == x.numpy()[0] == calls
    assert [node.labels for node in profile.nodes] == [(), ("count",), ("count",), ()]
    step(stream, x)
    assert start.elapsed_time(end) > 0 and step.stats().captures == 1
    assert not step.find_nan(stream, x) and x.numpy()[0] == 4
    with pytest.raises(rt.StateError, match="replayed no graph"):
        step.profile(stream, device.zeros(5, "int32"))
