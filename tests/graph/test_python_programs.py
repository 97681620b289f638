"""Random Python functions give the same results and leave the same state, graphed or not."""

import pytest

from tests.graph.python_programs import run


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_functions_act_as_they_do_plainly(first):
    seen = run(first, 100)
    assert seen["hits"] > seen["plain_calls"] > 0, "the programs must exercise both replays and refusals"


@pytest.mark.parametrize("seed", [44534, 54459])
def test_a_tuple_among_the_arguments_may_become_a_part_of_the_state(seed):
    assert run(seed, 1)["programs"] == 1
