"""`python -m tests.graph.test_random_programs DEVICE FIRST_SEED COUNT` checks that many programs."""

import random
import sys
from collections import Counter

import pytest

from infinirt_core._graph.passes.pipeline import hazard
from tests.graph import graphed_programs, programs
from tests.graph.every_pass import open_device


def check_seeds(bench, seeds):
    """Every fourth program is a graphed function."""
    seen = Counter()
    for seed in seeds:
        try:
            (programs if seed % 4 else graphed_programs).check(bench, random.Random(seed), seen)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return seen


def test_replays_and_graphed_calls_equal_plain_calls(device):
    seen = check_seeds(programs.Bench(device), range(400))
    expected = {"kernel", "copy", "fill", "host", "eager", "captures", "hits", "plain_calls"}
    optional = {"merged": "merged_launches", "early": "early_launch", "conditional": "conditionals"}
    expected |= {name for name, capability in optional.items() if device.capabilities[capability].is_native}
    assert expected <= set(+seen)


@pytest.mark.parametrize(
    "drops_edge",
    [
        *(
            lambda earlier, later, kind=kind: kind in hazard(earlier, later)
            for kind in ("read after write", "write after read", "write after write", "global")
        ),
        lambda earlier, later: earlier.opaque,
        lambda earlier, later: later.opaque,
    ],
)
def test_a_dropped_edge_is_caught(cpu, drops_edge):
    bench = programs.Bench(cpu)
    with pytest.raises(AssertionError, match="edge is missing"):
        for seed in range(200):
            programs.check(bench, random.Random(seed), Counter(), drops_edge)


if __name__ == "__main__":
    name, first, count = sys.argv[1], *map(int, sys.argv[2:])
    seen = check_seeds(programs.Bench(open_device(name)), range(first, first + count))
    print(f"{count} random programs on {name} equal their plain calls: {dict(seen)}")
