import gc

import pytest

import infinirt_core as rt
from infinirt_core.graph import capture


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
    cpu.trim()
    taken, allocate = cpu.memory_stats().in_use, cpu._driver.hooks["mem_alloc"]

    def limited(nbytes):
        if cpu._pool.in_use + cpu._pool.cached + nbytes > taken + budget:
            raise rt.OutOfMemoryError("full")
        return allocate(nbytes)

    monkeypatch.setitem(cpu._driver.hooks, "mem_alloc", limited)
    for mebibytes in (8, 7, 6, 9):
        stream.fill(cpu.alloc(mebibytes << 20), 0)
    before = cpu.memory_stats().graphs
    with stream.capture() as graph:
        stream.fill(cpu.alloc(4 << 20), 0)
    assert cpu.memory_stats().graphs == before + (4 << 20)
    with pytest.raises(
        rt.OutOfMemoryError, match=f"{before + (4 << 20):,} of them held by graphs\\) and 0 cached"
    ):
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
