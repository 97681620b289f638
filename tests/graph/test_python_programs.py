"""Random Python functions give the same results and leave the same state, graphed or not."""

import pytest

from tests.graph.python_programs import run


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_functions_act_as_they_do_plainly(first):
    seen = run(first, 100)
    assert seen["hits"] > seen["plain_calls"] > 0, "the programs must exercise both replays and refusals"
