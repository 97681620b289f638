"""A graphed call depends on what its code really does, and not on its names or where it is installed."""

import cProfile
import ctypes
import gc
import importlib
import logging
import os
import pstats
import queue
import random
import secrets
import signal
import sys
import threading
import time
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest

import infinirt_core as rt
from tests.graph.bytes_support import copy_of, counts, filled, first, of_byte
from tests.support import run_script

SOURCES = {
    "clock": time.perf_counter_ns,
    "date": lambda: datetime.now().microsecond,
    "random": random.random,
    "numpy": lambda: np.random.rand(),
    "new generator": lambda: np.random.default_rng().random(),
    "secrets": lambda: secrets.randbits(60),
    "uuid": lambda: uuid.uuid4().int,
    "mapped": lambda: next(map(os.urandom, [8])),
}


@pytest.mark.parametrize("source", SOURCES)
def test_what_differs_at_each_call_is_asked_at_each_call(stream, source):
    ask = SOURCES[source]
    step = rt.graphed(lambda stream: (of_byte(stream, 1), ask()))
    assert len({step(stream)[1] for _ in range(8)}) == 8
    assert counts(step) == (0, 8) and all(__file__ in reason for reason in step.stats().reasons)


def test_the_environment_and_files_are_read_again(stream, monkeypatch, tmp_path):
    path = tmp_path / "byte"
    from_environment = rt.graphed(lambda stream: of_byte(stream, int(os.getenv("BYTE", "0"))))
    from_file = rt.graphed(lambda stream: of_byte(stream, int(path.read_text())))
    assert first(from_environment(stream)) == 0
    for byte in (1, 2, 2, 1):
        monkeypatch.setenv("BYTE", str(byte))
        path.write_text(str(byte))
        assert first(from_environment(stream)) == first(from_file(stream)) == byte
    assert (counts(from_environment), counts(from_file)) == ((3, 0), (0, 4))


def test_effects_happen_once_a_call(stream, capsys, caplog):
    logger, recent, messages = logging.getLogger("effects"), deque([0, 0], maxlen=2), queue.Queue()
    effects = print, logger.error, recent.append, messages.put
    for effect in effects:
        step = rt.graphed(lambda stream, byte, effect=effect: (of_byte(stream, byte), effect(byte))[0])
        assert [first(step(stream, byte)) for byte in (1, 2, 1, 1, 2, 1)] == [1, 2, 1, 1, 2, 1]
    assert capsys.readouterr().out.split() == caplog.messages == list("121121")
    assert (list(recent), list(messages.queue)) == ([2, 1], [1, 2, 1, 1, 2, 1])


def test_a_log_call_below_the_loggers_level_is_no_obstacle(stream, caplog):
    logger = logging.getLogger("quiet")
    step = rt.graphed(lambda stream: (logger.debug("step"), of_byte(stream, 1)))
    for _ in range(8):
        step(stream)
    assert step.stats().replays >= 4, step.stats()
    with caplog.at_level(logging.DEBUG, "quiet"):
        step(stream), step(stream)
    assert caplog.messages == ["step"] * 2


@pytest.mark.parametrize("folder", ["src", "site-packages", "lib/python3/dist-packages"])
def test_a_helper_is_followed_wherever_it_is_installed(stream, tmp_path, monkeypatch, folder):
    (path := tmp_path / folder).mkdir(parents=True)
    (path / "sampler.py").write_text("BIAS = 1\ndef byte_for(config):\n    return BIAS + config.level\n")
    monkeypatch.syspath_prepend(path)
    helper, config = importlib.import_module("sampler"), SimpleNamespace(level=1)
    del sys.modules["sampler"]
    step = rt.graphed(lambda stream: of_byte(stream, helper.byte_for(config)))
    for helper.BIAS, config.level in ((1, 1), (5, 1), (5, 3), (1, 1)):
        assert first(step(stream)) == helper.BIAS + config.level
    assert counts(step) == (3, 0)


def test_code_that_does_not_run_counts_for_nothing(stream):
    state = SimpleNamespace(name="a-b", is_verbose=False, served=0)

    def step(stream):
        if state.is_verbose:
            print(time.time(), random.random(), state.served)
        return of_byte(stream, len(state.name.replace("-", "")))

    step = rt.graphed(step)
    for state.served in range(5):
        assert first(step(stream)) == 2
    assert counts(step) == (1, 0)


def test_equal_state_finds_its_graph_whatever_its_class_says(stream):
    class Config(SimpleNamespace):
        __eq__, __hash__ = lambda self, other: True, lambda self: 0

    holder = SimpleNamespace()
    step = rt.graphed(lambda stream: of_byte(stream, holder.config.level + sum(holder.active)))
    for level in (1, 1, 2, 1, 2):
        holder.config, holder.active = Config(level=level), [1, 2]
        assert first(step(stream)) == level + 3
    assert counts(step) == (2, 0)


def test_a_returned_argument_is_that_argument(device, stream):
    step, x = rt.graphed(lambda stream, x, byte: (stream.fill(x, byte), x, x[2:])[1:]), filled(device, 0)
    for byte in (1, 2, 1):
        same, tail = step(stream, x, byte)
        stream.fill(tail, 9)
        assert same is x and x.numpy().tolist() == [byte, byte, 9, 9]
    assert counts(step) == (2, 0)


@pytest.mark.parametrize("length", [10, 100_000, 10_000_000])
def test_an_undeclared_kernel_reaches_past_a_view_as_it_does_plainly(device, stream, length):
    source = "__global__ void shift(int* x, int* y) { int i = threadIdx.x; y[i] = x[i - 1] + x[i + 1]; x[-2] += !i; }"
    kernel = device.compile(source.replace("x[-2] += !i", "if (!i) x[-2] += 1")).kernel("shift")

    def step(stream, interior):
        stream.launch(kernel, 1, 4, interior, out := device.empty(4, "int32"))
        return out

    graphed = rt.graphed(step)
    for start in (2, 4, 2):
        ours, theirs = (device.asarray(np.arange(length) + start, "int32") for _ in range(2))
        found, expected = graphed(stream, ours[start : start + 4]), step(stream, theirs[start : start + 4])
        assert np.array_equal(found.numpy(), expected.numpy()) and np.array_equal(
            ours.numpy(), theirs.numpy()
        )
    assert graphed.stats().eager == (3 if length > 1 << 20 else 0), graphed.stats()


def test_work_for_a_thread_pool_is_done_at_each_call_even_by_the_same_function(device):
    @rt.graphed
    def step(stream, x, depth):
        return threads.submit(step, stream, x, depth - 1).result(60) if depth else copy_of(stream, x)

    with ThreadPoolExecutor(1) as threads:
        stream = device.stream()
        assert [first(step(stream, filled(device, byte), 1)) for byte in range(6)] == list(range(6))


def test_threads_observe_their_own_calls_side_by_side(device):
    def work(number):
        stream, state = device.stream(), {}
        step = rt.graphed(lambda stream: of_byte(stream, sum(state[key] for key in range(200))))
        for byte in range(number, number + 10):
            state.update(dict.fromkeys(range(200), 0) | {byte: byte})
            assert first(step(stream)) == first(step(stream)) == byte
        return counts(step)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(work, range(4))) == [(10, 0)] * 4
    finally:
        sys.setswitchinterval(interval)


def test_a_frozen_builtin_runs_only_with_the_python_code(stream, capsys):
    step = rt.graphed(lambda stream: print("ran") or of_byte(stream, 1), frozen=["print"])
    assert [first(step(stream)) for _ in range(3)] == [1] * 3
    assert capsys.readouterr().out == "ran\n" and counts(step) == (1, 0)


def test_an_audit_hook_that_lets_other_threads_run_spoils_no_observation():
    run_script("""
        import sys, time
        from tests.graph.test_graphed_effects import test_threads_observe_their_own_calls_side_by_side as check
        from tests.graph.graphed_choices import choose_untimed
        choose_untimed()
        sys.addaudithook(lambda event, arguments: event.startswith("sys.monitoring") and time.sleep(1e-4))
        check(rt.device("cpu"))
    """)


def test_a_change_by_another_thread_during_the_capture_is_not_lost(stream):
    state, inside = SimpleNamespace(byte=1), threading.Barrier(2)

    def step(stream):
        out = of_byte(stream, state.byte)
        if state.byte == 1:
            inside.wait(), inside.wait()
        return out

    def change():
        inside.wait()
        state.byte = 2
        inside.wait()

    (thread := threading.Thread(target=change)).start()
    step = rt.graphed(step, frozen=["inside"])
    assert first(step(stream)) in (1, 2)
    thread.join()
    assert [first(step(stream)) for _ in range(3)] == [2] * 3


def test_signal_handlers_and_collections_are_no_part_of_the_call(stream, monkeypatch):
    """An extension causes them here, so that they come in the capture."""
    monkeypatch.setenv("INFINIRT_TRUST_STREAMS", "1")
    send, collect, enable = (
        ctypes.CDLL(None)["raise"],
        ctypes.pythonapi.PyGC_Collect,
        ctypes.pythonapi.PyGC_Enable,
    )
    seen, number = [], int(signal.SIGUSR1)
    step = rt.graphed(lambda stream: (send(number), enable(), collect(), of_byte(stream, 1))[-1])
    before = signal.signal(number, lambda *_: seen.append("signal"))
    gc.callbacks.append(note := lambda phase, info: seen.append(phase))
    try:
        assert first(step(stream)) == 1
    finally:
        signal.signal(number, before)
        gc.callbacks.remove(note)
    assert (seen.count("signal"), "stop" in seen, counts(step)) == (1, True, (1, 0)), step.stats()


def test_an_exception_leaves_what_the_plain_call_leaves(stream):
    log = []

    def step(stream, byte):
        log.append(byte)
        return of_byte(stream, 1 // byte)

    step = rt.graphed(step)
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            step(stream, 0)
    assert log == [0] * 3


def test_tracers_and_profilers_keep_working(stream):
    state, lines, before = SimpleNamespace(byte=1), [], sys.gettrace()

    def step(stream):
        byte = state.byte
        return of_byte(stream, byte)

    def tracer(frame, event, argument):
        if frame.f_code is step.__code__ and event == "line":
            lines.append(frame.f_lineno - step.__code__.co_firstlineno)
        return tracer

    graphed = rt.graphed(step)
    sys.settrace(tracer)
    try:
        with cProfile.Profile() as profile:
            found = [first(graphed(stream)) for state.byte in (1, 1, 2)]
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert (found, lines, counts(graphed)) == ([1, 1, 2], [1, 2] * 2, (2, 0))
    assert "step" in pstats.Stats(profile).get_stats_profile().func_profiles


@pytest.mark.parametrize("function", [len, max, str.upper, dict, np.sum, os.fspath, "{}".format])
def test_any_callable_can_be_graphed(function):
    argument = {dict: {"a": 1}, np.sum: np.ones(3)}.get(function, "text")
    graphed = rt.graphed(function)
    assert [graphed(argument) for _ in range(3)] == [function(argument)] * 3


@pytest.mark.parametrize(("function", "is_pure"), [(time.time_ns, False), (sys.getrecursionlimit, True)])
def test_a_native_callable_is_followed_like_any_call(function, is_pure):
    graphed = rt.graphed(function)
    assert (len({graphed() for _ in range(4)}) == 1) == is_pure
