"""When a graphed function tries to capture, and what it says when it does not. No test reads a real clock."""

import time
import warnings
from types import SimpleNamespace

import pytest

import infinirt_core as rt
from infinirt_core._graphed import race
from tests.graph.bytes_support import copy_of, filled

CAPTURE = 20.0


@pytest.fixture
def clock(monkeypatch, timed_choices):
    """A plain call of `clock.work` takes a millisecond, and a watched one as long as CAPTURE of those."""
    clock = SimpleNamespace(now=0.0, is_watched=False)
    for module in ("engine", "plain"):
        monkeypatch.setattr(f"infinirt_core._graphed.{module}.perf_counter", lambda: clock.now)
    monkeypatch.setattr("infinirt_core._graphed.lookup.perf_counter", lambda: clock.now)

    def work(stream):
        clock.now += 1e-3 * (CAPTURE if stream.is_capturing else 1)

    clock.work = work
    return clock


def timed(clock, function):
    def step(stream, x, *args):
        clock.work(stream)
        return function(stream, x, *args)

    return rt.graphed(step, frozen=["clock"])


def test_a_scalar_that_never_comes_back_is_captured_once_and_named(clock, cpu):
    stream, x = cpu.stream(), cpu.zeros(4)
    step = timed(clock, lambda stream, x, t: stream.assign(x, t))
    with pytest.warns(rt.EagerWarning) as caught:
        for t in range(1000):
            step(stream, x, t / 4)
    assert (x.numpy() == 999 / 4).all() and (step.stats().captures, step.stats().eager) == (1, 999)
    (warning,) = caught
    assert warning.filename == __file__ and "`argument 2` is 2.0, and was 1.75" in str(warning.message)
    assert "name it in `params`" in str(warning.message) and len(step.stats().reasons) == 1


@pytest.mark.parametrize("lengths", [2, 40, 300])
@pytest.mark.parametrize("rounds", [3, 35, 100])
def test_no_run_of_calls_costs_twice_the_plain_ones_past_the_first_capture(clock, cpu, lengths, rounds):
    stream, step = cpu.stream(), timed(clock, lambda stream, x: stream.fill(x, 1))
    for x in [cpu.zeros(1 + length) for length in range(lengths)] * rounds:
        step(stream, x)
    assert clock.now <= 1e-3 * (CAPTURE + 2 * lengths * rounds)
    if rounds != 35 and lengths < step.stats().limit:
        assert step.stats().graphs == (1 if rounds == 3 else lengths)


def test_a_bucket_that_waits_for_its_capture_is_not_told_to_use_buckets(clock, cpu):
    stream, step = (
        cpu.stream(),
        rt.graphed(lambda stream, x: clock.work(stream), buckets=[2, 4, 8], frozen=["clock"]),
    )
    for length in (2, 3, 7):
        step(stream, cpu.zeros(length))
    ((reason, count),) = step.stats().reasons.items()
    assert reason.startswith("its graph waits") and count == 2


def test_a_function_that_never_replays_is_seldom_tried(clock, cpu):
    stream, x, log = cpu.stream(), cpu.zeros(4), []
    step = timed(clock, lambda stream, x: log.append(time.time()))
    for _ in range(2000):
        step(stream, x)
    assert len(log) == step.stats().eager == 2000 and clock.now < 2 * 1.05


def test_a_strict_function_captures_at_once_and_raises_where_it_would_run_eagerly(timed_choices, cpu):
    stream, log = cpu.stream(), []
    step = rt.graphed(lambda stream, x, logs=False: logs and log.append(1), strict=True)
    for length in (1, 2, 3):
        step(stream, cpu.zeros(length))
    assert (step.stats().captures, step.stats().eager) == (3, 0)
    with pytest.raises(rt.StateError, match=r"would run eagerly: .*changes Python state: log"):
        for _ in range(3):
            step(stream, cpu.zeros(1), True)
    assert len(log) == 2


def test_state_that_changes_is_named_with_both_values(clock, cpu):
    stream, x, options = cpu.stream(), cpu.zeros(4), SimpleNamespace(rate=0)
    step = timed(clock, lambda stream, x: stream.assign(x, options.rate))
    with pytest.warns(rt.EagerWarning, match="`options.rate` is 8, and was 0; keep it in a tensor"):
        for options.rate in range(100):
            step(stream, x)
    assert (x.numpy() == 99).all() and step.stats().captures == 1


def test_each_cause_warns_once_and_a_warning_that_raises_comes_before_the_call(cpu):
    stream, log = cpu.stream(), []
    step = rt.graphed(lambda stream, x: log.append(1), buckets=[2])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in [2] * 20 + [3] * 20:
            step(stream, cpu.zeros(length))
    assert ["log" in str(each.message) for each in caught] == [True, False]
    step, log[:] = rt.graphed(lambda stream: log.append(1)), []
    with warnings.catch_warnings(), pytest.raises(rt.EagerWarning):
        warnings.simplefilter("error")
        for calls in range(20):  # noqa: B007
            step(stream)
    assert len(log) == calls


@pytest.mark.parametrize(("microseconds", "is_kept"), [((90, 100), True), ((300, 100), False)])
def test_a_graph_whose_copies_cost_more_than_it_saves_gives_way(
    timed_choices, monkeypatch, device, stream, microseconds, is_kept
):
    real = race._TimedCall
    monkeypatch.setattr(
        race, "_TimedCall", lambda side, start, end, _: real(side, start, start, microseconds[side] / 1e6)
    )
    step, x = rt.graphed(lambda stream, x, y: stream.copy(y, x[:1])), device.zeros(1 << 18)
    for value in range(24):
        stream.assign(x, value)
        step(stream, x, y := device.zeros(1))
        assert y.item() == value
    stats = step.stats()
    assert (stats.graphs, stats.replays) == ((1, 21) if is_kept else (0, 15))
    assert any("300 µs, and the plain call 100" in each for each in stats.reasons) != is_kept


@pytest.mark.parametrize("given", [lambda x: x, lambda x: x[1:]], ids=["itself", "view"])
def test_an_eager_function_may_reach_an_argument_through_its_own_state(device, stream, given):
    box, seen = SimpleNamespace(), []

    @rt.eager
    def overwrite(stream, part):
        seen.append(box.tensor.numpy().tolist())
        stream.fill(box.tensor, 7)
        stream.fill(part[-1:], 9)

    def step(stream, x):
        stream.fill(x[:1], 2)
        overwrite(stream, given(x))
        return copy_of(stream, x)

    step, box.tensor = rt.graphed(step), filled(device, 0)
    for _ in range(3):
        assert step(stream, filled(device, 1)).numpy().tolist() == [2, 1, 1, 9]
    box.tensor = x = filled(device, 1)
    assert step(stream, x).numpy().tolist() == x.numpy().tolist() == [7, 7, 7, 9]
    assert (seen[-1], step.stats().replays) == ([2, 1, 1, 1], 3), step.stats()


def test_an_eager_function_becomes_an_eager_segment(device, stream):
    log = []

    @rt.eager
    def double_on_the_host(stream, x):
        stream.synchronize()
        log.append(x.item())
        stream.assign(x, 2 * log[-1])

    def step(stream, x):
        stream.copy(middle := device.empty(1), x)
        double_on_the_host(stream, middle)
        stream.copy(out := device.empty(1), middle)
        return out

    step = rt.graphed(step)
    assert [step(stream, device.full(1, value)).item() for value in range(5)] == [0, 2, 4, 6, 8]
    assert log == [0, 1, 2, 3, 4] and step.stats().replays == 4, step.stats()
    read = rt.eager(lambda x: x.item())
    step = rt.graphed(lambda x: read(x) + 1)
    assert [step(device.full(1, value)) for value in range(4)] == [1, 2, 3, 4]
    assert "returns a value" in " ".join(step.stats().reasons)
    with pytest.raises(rt.ArgumentTypeError):
        rt.eager(3)


def test_an_obstacle_is_not_tried_again_for_each_new_scalar(clock, cpu):
    stream, x = cpu.stream(), cpu.zeros(4)
    step = timed(clock, lambda stream, x, t: stream.assign(x, t + 0 * time.time()))
    for t in range(2000):
        step(stream, x, t)
    assert clock.now <= 1e-3 * (10 * CAPTURE + 1.05 * 2000) and x.numpy()[0] == 1999


def test_a_frozen_function_says_what_differs_from_its_graphs(cpu):
    stream = cpu.stream()
    step = rt.graphed(lambda stream, x, **options: copy_of(stream, x), buckets=[4, 8])
    step.prepare(stream, filled(cpu, 1, 3))
    step.freeze()
    step(stream, filled(cpu, 1, 7), return_dict=True)
    (reason,) = step.stats().reasons
    assert reason.startswith(__file__) and "`return_dict` is True, and was left out" in reason
