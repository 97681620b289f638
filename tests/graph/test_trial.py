"""The choice of a schedule, on a queue whose clock the test sets."""

from itertools import chain, count, repeat
from types import SimpleNamespace

import pytest

from infinirt_core._graph.replay.trial import BRANCHED, CAPTURED, OPTIMISED, Trial


def choose(times):
    """The schedule that wins, and the launches that it took. `times` gives each one's milliseconds in turn."""
    now = [0]

    def program(name):
        return SimpleNamespace(name=name, run=lambda queue: now.append(now[-1] + next(times[name])))

    queue = SimpleNamespace(
        handles=SimpleNamespace(event=lambda has_timing: SimpleNamespace()),
        mark=lambda event: setattr(event, "value", now[-1]),
        has_reached=lambda event: True,
        driver=SimpleNamespace(elapsed=lambda start, end: end - start),
    )
    trial = Trial({name: program(name) for name in times})
    for launches in count(1):
        trial.run(queue)
        if outcome := trial.outcome():
            return outcome[0].name, launches


@pytest.mark.parametrize(
    ("times", "winner"),
    [((900, 1000, 950), OPTIMISED), ((995, 1000, 1100), CAPTURED), ((900, 1000, 800), BRANCHED)],
)
def test_steady_times_take_one_round(times, winner):
    assert choose(dict(zip((OPTIMISED, CAPTURED, BRANCHED), map(repeat, times), strict=True))) == (winner, 12)


def test_a_round_that_other_work_disturbed_is_repeated():
    disturbed = {
        OPTIMISED: chain([3000, 5000, 2100, 4000], repeat(800)),
        CAPTURED: chain([2000, 4500, 3000, 6000], repeat(1000)),
    }
    winner, launches = choose(disturbed)
    assert winner == OPTIMISED and 8 < launches <= 32


def test_endless_noise_still_ends_in_a_choice():
    assert choose({OPTIMISED: count(1000, 500), CAPTURED: count(1000, 500)}) == (CAPTURED, 32)
