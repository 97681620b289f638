"""Whole programs, as their users write them, with one line of `rt.graphed` and without it.

    python -m tests.benchmarks.jobs [NAME ...] [--emulate]

A name is that of a job, or of its module. Weights are random, and every request is new. The plain program, ours and
`torch.cuda.graph` by hand each have a process of their own, and only ours imports infinirt. Each serves the same
requests, in turns and while nothing else runs: first to warm up, until ours has stopped capturing or has had twenty times
the job's number, and then in timed rounds. All results are compared. The time is the mean of those rounds, so a late
capture counts.
"""

from functools import partial
from statistics import geometric_mean

from tests.benchmarks.harness import Result
from tests.benchmarks.jobs.runner import BY_HAND, PLAIN, run


class Workloads(dict):
    """All jobs are one workload, so that they share their imports. `jobs:embed,rerank` chooses some."""

    def __missing__(self, names):
        return partial(run, names.split(","))


WORKLOADS = Workloads(all=run)


def summary(results):
    """Ratios, as one's own figure against a peer of one."""
    plain, by_hand = ([each for each in results if peer in each.peers] for peer in (PLAIN, BY_HAND))
    public = [each for each in plain if each.name.startswith("public")]
    for name, measure, peer, found, target in (
        ("geometric mean", geometric_mean, PLAIN, plain, 3.0),
        ("public examples, geometric mean", geometric_mean, PLAIN, public, None),
        ("worst", min, PLAIN, plain, 0.95),
        ("worst against a graph by hand", min, BY_HAND, by_hand, 1.0),
    ):
        if found:
            ratio = measure(each.ratio for each in found)
            yield Result(f"jobs: {name} of {len(found)}", 1.0, {peer: ratio}, target, unit="")
