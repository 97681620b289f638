import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import infinirt_core as rt
from infinirt_core._graph.record import capture
from infinirt_core._memory.allocator import drop_caches
from infinirt_core.conformance.fixtures import gated
from infinirt_core.plugin._host_memory import usable_host_bytes
from infinirt_core.plugin.discovery import load_plugin

MIB = 1 << 20


@pytest.fixture
def fresh(device):
    """The device once more, with an empty allocator."""
    yield (twin := rt.Device(load_plugin(device.type), device.index))
    twin.trim()


def taken(device):
    stats = device.memory_stats()
    return stats.in_use + stats.cached


def test_memory_comes_back_in_a_program_that_never_waits(device, stream):
    device.trim()
    baseline = device.memory_stats().in_use
    for _ in range(20_000):
        stream.fill(device.alloc(4096), 0)
    stats = device.memory_stats()
    assert stats.in_use + stats.cached - baseline < 20_000 * 4096 // 2


def test_the_cache_is_given_back_before_memory_is_said_to_be_out(cpu, monkeypatch):
    stream, budget = cpu.stream(), 10 << 20
    gc.collect()
    drop_caches(cpu._context)  # Other tests' graphed functions would give way.
    cpu.trim()
    taken, allocate = cpu.memory_stats().in_use, cpu._driver.hooks["mem_alloc"]

    def limited(nbytes):
        if cpu._allocator.in_use + cpu._allocator.cached > taken + budget:  # The request is in `cached`.
            raise rt.OutOfMemoryError("full")
        return allocate(nbytes)

    monkeypatch.setitem(cpu._driver.hooks, "mem_alloc", limited)
    for mebibytes in (8, 7, 6, 9):
        stream.fill(cpu.alloc(mebibytes << 20), 0)
    before = cpu.memory_stats().graphs
    with stream.capture() as graph:
        stream.fill(cpu.alloc(4 << 20), 0)
    assert cpu.memory_stats().graphs == before + (4 << 20)
    with pytest.raises(rt.OutOfMemoryError, match=f"{before + (4 << 20):,} of them held by graphs"):
        cpu.alloc(8 << 20)
    graph.close()
    assert cpu.alloc(8 << 20).nbytes <= cpu.memory_stats().peak


def test_limits_are_refused_by_name(cpu, monkeypatch):
    with pytest.raises(rt.ResourceLimitError, match="256 parameters"):
        cpu.compile('extern "C" __global__ void f() {}').kernel("f", *["int32"] * 257)
    with pytest.raises(rt.ResourceLimitError, match="characters"):
        cpu.compile(" " * ((16 << 20) + 1))
    monkeypatch.setattr(capture, "MAX_NODES", 3)
    stream, x = cpu.stream(), cpu.zeros(1)
    with pytest.raises(rt.ResourceLimitError, match="at most 3 nodes"), stream.capture():
        while True:
            stream.fill(x, 0)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_growing_array_leaves_a_bounded_cache(fresh, is_busy):
    stream = fresh.stream()

    def grow():
        for step in range(1, 120):
            array = fresh.alloc(step * MIB)
        return taken(fresh) / fresh.memory_stats().peak, array

    if is_busy:
        with gated(stream):
            assert grow()[0] < 4
    else:
        assert grow()[0] < 2
    fresh.synchronize()
    assert taken(fresh) < 2 * fresh.memory_stats().peak


def test_blocks_are_split_and_joined(fresh):
    fresh.alloc(64 * MIB)
    parts = [fresh.alloc(8 * MIB) for _ in range(8)]
    assert len({part.ptr for part in parts}) == 8
    del parts
    fresh.alloc(64 * MIB)
    assert taken(fresh) == 64 * MIB


def test_a_loop_that_never_waits_stays_flat(fresh):
    stream, total = fresh.stream(), fresh.zeros((200, 1), "uint8")
    stream.fill(total, 0)
    with gated(stream):
        for number in range(200):
            stream.fill(temporary := fresh.alloc(8 * MIB), number)
            stream.copy(total[number], temporary[-1:])
        assert taken(fresh) <= 25 * MIB
    assert total.numpy().ravel().tolist() == list(range(200))


def test_a_block_that_one_stream_has_freed_is_not_used_early_by_another(fresh):
    stream, other, out = fresh.stream(), fresh.stream(), fresh.zeros(8 * MIB, "uint8")
    first = fresh.alloc(8 * MIB)
    stream.fill(first, 1)
    with gated(stream):
        stream.copy(out, first)
        del first
        other.fill(fresh.alloc(8 * MIB), 2)
        other.synchronize()
    assert (out.numpy() == 1).all()


@pytest.mark.parametrize("pool", [None, rt.GraphPool])
def test_a_capture_needs_only_the_temporaries_that_are_live_together(fresh, pool):
    stream, x = fresh.stream(), fresh.alloc(8 * MIB)
    with stream.capture(pool=pool and pool()) as graph:
        stream.fill(x, 5)
        for _ in range(100):
            stream.copy(following := fresh.alloc(8 * MIB), x)
            x = following
    graph.launch(stream)
    assert (x.numpy() == 5).all()
    assert fresh.memory_stats().peak <= 64 * MIB


def test_the_budget_respects_a_containers_limit(tmp_path):
    (tmp_path / "groups").write_text("0::/pod/worker\n")
    (tmp_path / "pod/worker").mkdir(parents=True)
    (tmp_path / "pod/memory.max").write_text(f"{64 * MIB}\n")
    (tmp_path / "pod/worker/memory.max").write_text("max\n")
    assert usable_host_bytes(str(tmp_path / "groups"), str(tmp_path)) == 64 * MIB


def test_statistics_can_be_read_while_other_threads_capture(device):
    def capture_often():
        stream = device.stream()
        for _ in range(300):
            with stream.capture():
                stream.fill(device.alloc(64), 0)

    with ThreadPoolExecutor(2) as threads:
        jobs = [threads.submit(capture_often) for _ in range(2)]
        while not all(job.done() for job in jobs):
            stats = device.memory_stats()
            assert 0 <= stats.graphs <= stats.in_use
    assert [job.result() for job in jobs] == [None, None]
