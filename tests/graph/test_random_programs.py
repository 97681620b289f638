import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from infinirt_core.graph.passes import dependencies
from tests.graph.programs import Bench, check


@pytest.fixture(scope="module")
def bench(device):
    return Bench(device)


@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True))
def test_replay_equals_eager(bench, rng):
    check(bench, rng)


def assert_a_fault_is_found(bench):
    with pytest.raises(AssertionError, match=r"edge is missing|replay differs"):
        for seed in range(100):
            check(bench, random.Random(seed))


@pytest.mark.parametrize("kind", ["read after write", "write after read", "write after write", "global"])
def test_a_dropped_data_edge_is_caught(bench, monkeypatch, kind):
    right = dependencies.data_edges

    def without_one_kind(nodes):
        return [
            {index for index in after if kind not in dependencies.hazard(nodes[index], node)}
            for node, after in zip(nodes, right(nodes), strict=True)
        ]

    monkeypatch.setattr(dependencies, "data_edges", without_one_kind)
    assert_a_fault_is_found(bench)


@pytest.mark.parametrize("side", ["into", "out of"])
def test_a_dropped_edge_of_an_opaque_node_is_caught(bench, monkeypatch, side):
    right = dependencies._add_barrier_edges

    def without_one_side(nodes, edges):
        right(nodes, edges)
        for node, after in zip(nodes, edges, strict=True):
            after -= {index for index in after if (node if side == "into" else nodes[index]).opaque}

    monkeypatch.setattr(dependencies, "_add_barrier_edges", without_one_side)
    assert_a_fault_is_found(bench)
