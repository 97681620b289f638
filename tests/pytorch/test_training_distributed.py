"""`DistributedDataParallel` round a graphed module, and inside a graphed function."""

import subprocess
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.pytorch.training import adam, batch, loss_of, network, train_both

STEPS = 12


def train(place, graphed, **options):
    """Every third step adds to its gradients with no exchange. Each rank has data of its own."""

    def loop(wrap):
        wraps = {
            name: wrap if name == graphed else lambda each: each for name in ("module", "wrapper", "step")
        }
        model = network(place, torch.nn.BatchNorm1d(32))
        parallel = wraps["wrapper"](DistributedDataParallel(wraps["module"](model), **options))
        optimizer, step = adam(place, model), wraps["step"](lambda x, y: loss_of(parallel, x, y).backward())
        torch.manual_seed(dist.get_rank())
        for number in range(STEPS):
            if number % 3 == 1:
                with parallel.no_sync():
                    step(*batch(place))
            else:
                step(*batch(place))
                optimizer.step()
                yield model
                optimizer.zero_grad()

    stats = train_both(place, loop)
    assert graphed != "module" or stats.replays >= 2 * STEPS - 7, stats


def train_every_way(place):
    for graphed in ("module", "wrapper", "step"):
        train(place, graphed)
    train(place, "module", find_unused_parameters=True, gradient_as_bucket_view=True)


def test_one_rank(place, tmp_path):
    dist.init_process_group(
        "nccl" if place == "cuda" else "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
    )
    try:
        train_every_way(place)
    finally:
        dist.destroy_process_group()


def test_two_gloo_ranks(place, tmp_path):
    command = [sys.executable, "-m", __name__, place, f"file://{tmp_path}/store"]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [each.wait(100) for each in ranks] == [0, 0]
    finally:
        [each.kill() for each in ranks]


if __name__ == "__main__":
    from tests.graph.graphed_choices import choose_untimed
    from tests.pytorch import emulation

    place, store, rank = sys.argv[1:]
    if place == "cpu":
        emulation.install()
    choose_untimed()
    dist.init_process_group("gloo", store, rank=int(rank), world_size=2)
    train_every_way(place)
    dist.destroy_process_group()
