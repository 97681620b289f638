"""Training steps behind `graphed`, against the eager step and PyTorch's three ways to replay one.

Each step gets a new batch. Before any timing, 100 of our steps are checked against the plain loop's.
"""

import gc
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from statistics import geometric_mean
from unittest.mock import patch

import infinirt_core as rt
from tests.benchmarks.harness import OURS, Result, alone, beside_others, race
from tests.benchmarks.models import MIB, schedule_of

CHECKED_STEPS, LARGE_CHECKED_STEPS, STEPS, ROUNDS, LARGE = 100, 12, 10, 5, 10
TASKS = {
    "Recommender": "Recommender", "GRU": "Gru", "SAC": "SoftActorCritic", "BERT-base": "Bert", "GPT": "Gpt",
    "ResNet-18": "ResNet", "ViT-tiny": "Vit", "T5-small": "T5", "VAE": "Vae", "U-Net": "Unet",
}  # fmt: skip


def unchanged(value, *batch):
    return value


class Loop:
    """One model in training. `around_step` and `around_model` get what they wrap, and a batch.

    The optimiser is a fused and capturable AdamW, or if it `is_default`, the default one with a cosine schedule.
    """

    def __init__(self, task, scale=1, is_default=False, around_step=unchanged, around_model=unchanged):
        import torch

        from tests.benchmarks import trained_models

        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = getattr(trained_models, task)().train()
            batches = [self.model.batch(scale) for _ in range(3)]
        options = {} if is_default else {"fused": True, "capturable": True}
        self.optimizers = optimizers = [
            torch.optim.AdamW(each.parameters(), 1e-4, **options) for each in self.model.trained_apart()
        ]
        schedule = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=1000)
        self.schedules = list(map(schedule, optimizers)) if is_default else []
        self.forward = around_model(self.model, *batches[0])
        self.step = around_step(self.model.step_with(optimizers, self.forward), *batches[0])
        self._batches = cycle(batches)

    def run(self, count=STEPS):
        import torch

        losses = []
        for _ in range(count):
            losses.append(self.step(*next(self._batches)))
            for each in self.schedules:
                each.step()
        torch.cuda.synchronize()
        return losses

    def outcome(self, count):
        """The losses and the weights, which later steps go on to change."""
        import torch

        torch.manual_seed(1)
        return [torch.stack(self.run(count)), *self.model.state_dict().values()]


def check(found, plain, count):
    """`plain()` makes the loop that it must equal. If two such differ, it may be a few times as far from one."""
    from tests.pytorch.support import have_same_bits

    expected = plain().outcome(count)
    assert found[0].isfinite().all()
    if have_same_bits(found, expected):
        return ""
    ours, theirs = (distance(each, expected) for each in (found, plain().outcome(count)))
    assert ours <= 4 * theirs, f"it is {ours:.3g} from the plain loop, which is {theirs:.3g} from itself"
    return f"two plain loops differ by {theirs:.2g}, and ours from one by {ours:.2g}"


def distance(first, second):
    return (
        sum(
            (a.double() - b.double()).square().sum().item()
            for a, b in zip(first[1:], second[1:], strict=True)
        )
        ** 0.5
    )


def hiding_capture(task):
    """transformers takes a slower path when it sees a capture."""
    from tests.benchmarks import trained_models

    can_hide = getattr(trained_models, task).can_hide_capture
    return patch("torch.cuda.is_current_stream_capturing", bool) if can_hide else nullcontext()


def pytorchs_graph(task, step, *batch):
    """As in PyTorch's manual."""
    import torch

    inputs, graph, stream = [each.clone() for each in batch], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*inputs)
    for each in gc.get_objects():
        if type(each) is torch.nn.Parameter:
            each.grad = None
    with torch.cuda.graph(graph, stream=stream), hiding_capture(task):
        loss = step(*inputs)

    def replay(*batch):
        torch._foreach_copy_(inputs, batch)
        graph.replay()
        return loss

    return replay


def graphed_callable(task, model, *batch):
    """A graph serves one form of call, and so the actor's loss gets its own."""
    import torch

    class Call(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *batch):
            return self.model(*batch)

    counts = [len(batch), 1][: len(model.trained_apart())]
    with hiding_capture(task):
        made = {
            count: torch.cuda.make_graphed_callables(
                Call(), tuple(each.clone() for each in batch[:count]), allow_unused_input=True
            )
            for count in counts
        }
    return lambda *batch: made[len(batch)](*batch)


def ours(function, *batch):
    return rt.graphed(function)


def with_peak(build):
    """A loop that has settled, and the most MiB that it has added on the way, its warm-up and capture included."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    result = build()
    return result, (torch.cuda.max_memory_reserved() - before) / MIB


def compare(
    name, peer_name, make_peer, make_ours, make_plain, count=CHECKED_STEPS, target=None, has_memory=False
):
    """The peer is also timed before ours exists, and counts at its best."""
    with beside_others():
        import torch

        from infinirt_core.libraries.torch import backend as compile_backend

        torch.set_float32_matmul_precision("high")
        (peer, _), theirs = with_peak(lambda: ((loop := make_peer()), loop.run(5)))
    with alone():
        before = race({peer_name: peer.run}, ROUNDS, STEPS)[peer_name]
    with beside_others():
        (loop, found), memory = with_peak(lambda: ((loop := make_ours()), loop.outcome(count)))
        note = check(found, make_plain, count)
        loop.run(20)  # Its first replays choose the schedule.
    with alone():
        times = race({OURS: loop.run, peer_name: peer.run}, ROUNDS, STEPS)
    graphed = next((each for each in (loop.step, loop.forward) if isinstance(each, rt.Graphed)), None)
    stats = compile_backend.stats() if graphed is None else graphed.stats()
    schedule = schedule_of(graphed) if graphed is not None and stats.graphs else ()
    print(f"{name}: {stats.replays} replays, {stats.reasons}", *schedule, sep="\n    ")
    yield Result(name, times[OURS], {peer_name: min(before, times[peer_name])}, target, note=note)
    if has_memory:
        yield Result(f"{name}, memory", memory, {peer_name: theirs}, 1 / 1.25, unit="MiB")


def whole_step(label, task, scale=1):
    loop = partial(Loop, task, scale)
    name, count = (
        (f"{label}: step", CHECKED_STEPS) if scale == 1 else (f"{label}: large step", LARGE_CHECKED_STEPS)
    )
    peer = partial(loop, around_step=partial(pytorchs_graph, task))
    return compare(name, "torch.cuda.graph", peer, partial(loop, around_step=ours), loop, count, 0.99, True)


def default_optimiser(label, task):
    loop = partial(Loop, task, is_default=True)
    return compare(f"{label}: default optimiser", "eager", loop, partial(loop, around_step=ours), loop)


def module(label, task):
    loop = partial(Loop, task)
    peer = partial(loop, around_model=partial(graphed_callable, task))
    return compare(f"{label}: module", "make_graphed_callables", peer, partial(loop, around_model=ours), loop)


def backend(label, task):
    """It must equal Inductor's loop, whose settings are ours but for the graphs."""

    def loop(**options):
        import torch

        return Loop(task, around_model=lambda model, *batch: torch.compile(model, dynamic=False, **options))

    def peer():
        import torch

        made = loop(mode="reduce-overhead")
        made.step = partial(
            lambda step, *batch: (torch.compiler.cudagraph_mark_step_begin(), step(*batch))[1], made.step
        )
        return made

    plain = partial(loop, options={"triton.cudagraphs": False, "allow_buffer_reuse": False})
    return compare(f"{label}: backend", "reduce-overhead", peer, partial(loop, backend="infinirt"), plain)


def summary(results):
    """Ratios, as one's own figure against a peer of one."""
    for kind, measure, target in (
        ("step", geometric_mean, 1.5),
        ("step", min, 0.99),
        ("default optimiser", geometric_mean, 4),
        ("module", geometric_mean, 1.2),
        ("backend", geometric_mean, 1.3),
        ("large step", geometric_mean, None),
        ("large step", min, 0.99),
        ("step, memory", min, 0.8),
        ("large step, memory", min, 0.8),
    ):
        if found := [each.ratio for each in results if each.name.endswith(f": {kind}")]:
            name = f"training: {kind}, {'worst' if measure is min else 'geometric mean'} of {len(found)}"
            yield Result(name, 1.0, {"PyTorch": measure(found)}, target, unit="")


KINDS = {
    "backend": backend, "step": whole_step, "large": partial(whole_step, scale=LARGE), "default": default_optimiser,
    "module": module,
}  # fmt: skip
WORKLOADS = {
    f"{label.lower()}-{kind}": partial(workload, label, task)
    for kind, workload in KINDS.items()
    for label, task in TASKS.items()
}
