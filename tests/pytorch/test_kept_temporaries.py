"""An eager function may keep a temporary, and another may write it, as an asynchronous collective does."""

import random

import pytest
import torch

import infinirt_core as rt
from infinirt_core.libraries.torch.capture.copies import EagerCopies, _EagerCopy
from tests.pytorch.support import have_same_bits, reasons
from tests.pytorch.test_breaks import compare, signed


def overlapped():
    """`start` keeps a tensor, and `finish` triples all that were kept."""
    pending = []

    @rt.eager
    def finish(*given):
        while pending:
            pending.pop().mul_(3)
        for each in given:
            each.add_(1)

    return rt.eager(lambda tensor: pending.append(tensor)), finish


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_given_again", [False, True])
def test_a_later_write_to_a_kept_temporary_comes_back(place, mode, is_given_again):
    def make():
        start, finish = overlapped()

        def step(x):
            rows = torch.zeros(3, 4, device=place)
            for number in (1, 0, 2):
                rows[number] = x + number
                start(rows[number])
            finish(*[rows] * is_given_again)
            return rows + 1

        return step, ()

    with mode():
        graphed = compare(make, signed(place, [1] * 8))
    assert graphed.stats().replays >= 4, reasons(graphed)


def test_a_copy_that_is_not_kept_is_not_compared_later(place, monkeypatch):
    verdicts, copy_back = [], _EagerCopy.copy_back
    monkeypatch.setattr(
        _EagerCopy, "copy_back", lambda copy: verdicts.append(copy_back(copy)) or verdicts[-1]
    )
    double = rt.eager(lambda tensor: (tensor.mul_(2), None)[1])

    @rt.graphed
    def step(x):
        double(y := x + 1)
        return y + 1

    for _ in range(5):
        assert step(torch.ones(4, device=place)).tolist() == [5] * 4
    assert verdicts and not any(verdicts)


def test_a_write_in_flight_is_not_undone_by_the_next_eager_function(place, monkeypatch):
    in_flight, catch_up = [], EagerCopies.catch_up

    def land():
        while in_flight:
            in_flight.pop().mul_(3)

    # The write lands while the graph runs.
    monkeypatch.setattr(EagerCopies, "catch_up", lambda *arguments: (land(), catch_up(*arguments)))
    start, finish = rt.eager(lambda tensor: in_flight.append(tensor)), rt.eager(land)

    @rt.graphed
    def step(x):
        pairs = torch.stack([x, x], dim=1)
        start(pairs[:, 0])
        pairs[:, 1].neg_()
        start(pairs[:, 1])
        finish()
        return pairs + 1

    for _ in range(6):
        assert step(torch.ones(4, device=place)).tolist() == [[4, -2]] * 4
    assert step.stats().replays >= 3


def test_a_kept_temporary_that_the_call_has_dropped_is_left_alone(place):
    def make():
        log = []
        keep = rt.eager(lambda tensor: log.append(tensor))

        def step(x):
            for _ in range(4):
                keep(x := x * 2)
            return x + 1

        return step, log

    assert compare(make, signed(place, [1] * 8)).stats().replays >= 4


@pytest.mark.parametrize("is_written", [False, True])
def test_a_replay_stops_while_a_temporary_is_kept(place, is_written):
    start, finish = overlapped()

    @rt.graphed
    def step(x):
        start(doubled := x * 2)
        other = x + 1 if x[0] > 0 else x - 1
        if is_written:
            finish()
        return doubled + other

    for _ in range(6):
        assert step(torch.ones(1, device=place)).item() == (8 if is_written else 4)
    assert step.stats().replays
    if is_written:
        with pytest.raises(rt.StateError, match="had kept was written after that"):
            step(-torch.ones(1, device=place))
    else:
        assert step(-torch.ones(1, device=place)).item() == -4


@pytest.mark.parametrize("seed", range(12))
def test_random_parts_are_kept_and_written(place, seed):
    rng = random.Random(seed)
    parts = [(), (0,), (2,), (slice(None), 1), (slice(1, 3), slice(2, 4)), (slice(0, 0),)]
    plan = [(rng.randrange(5), rng.randrange(2), rng.choice(parts)) for _ in range(14)]

    def results(wrap):
        start, finish = overlapped()

        def step(x):
            tensors = [x + 1, x * 2]
            for action, which, part in plan:
                if action == 0:
                    tensors[which] = tensors[0] - tensors[1] / 2
                elif action == 1:
                    tensors[which][part].add_(0.5)
                else:
                    (finish if action == 2 else start)(tensors[which][part])
            finish()
            return tensors[0] + tensors[1]

        step = wrap(step)
        return [step(torch.arange(12.0, device=place).view(3, 4) + turn) for turn in range(6)], step

    (expected, _), (found, graphed) = results(lambda step: step), results(rt.graphed)
    assert have_same_bits(found, expected) and graphed.stats().replays, reasons(graphed)
