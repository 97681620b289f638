"""A collective is replayed only where every rank is known to do the same."""

import pytest
import torch
import torch.distributed as dist

import infinirt_core as rt
from tests.pytorch.support import counts, reasons


@pytest.fixture
def group(place, tmp_path):
    backend = "nccl" if place == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def reduced(x):
    y = x * 2
    dist.all_reduce(y)
    return y + 1


@pytest.mark.usefixtures("group")
def test_no_rank_captures_by_itself(place):
    graphed, x = rt.graphed(reduced), torch.ones(4, device=place)
    assert [graphed(x).tolist() for _ in range(5)] == [[3] * 4] * 5
    assert counts(graphed) == (0, 0, 5) and "`prepare` and `freeze`" in reasons(graphed)


@pytest.mark.usefixtures("group")
def test_ranks_that_prepare_and_freeze_replay(place):
    graphed, x = rt.graphed(reduced), torch.ones(4, device=place)
    graphed.prepare(x)
    assert graphed(x).tolist() == [3] * 4 and counts(graphed) == (1, 0, 1) and "freeze" in reasons(graphed)
    graphed.freeze()
    assert graphed(x * 2).tolist() == [5] * 4 and counts(graphed) == (1, 1, 1), reasons(graphed)
    graphed.clear()
