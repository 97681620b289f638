"""Inductor's forward and backward passes, replayed."""

from functools import partial

import pytest
import torch

import infinirt_core as rt
from infinirt_core.libraries.torch import backend, compat
from tests.pytorch.support import have_same_bits
from tests.pytorch.training import adam, batch, loss_of, network, snapshot

STEPS = 8


class Attention(torch.nn.Module):
    def forward(self, x):
        heads = x.view(len(x), 1, 4, 8)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).flatten(1)


def train(place, prepare, wrap=lambda step: step):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = network(place, torch.nn.LayerNorm(32), Attention(), torch.nn.Dropout(0.1))
    fast, optimizer = prepare(model), adam(place, model)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        (loss := loss_of(fast, x, y)).backward()
        optimizer.step()
        return loss

    with torch.enable_grad():
        return snapshot([[step(*batch(place)) for _ in range(STEPS)], model]), fast, step


@pytest.mark.parametrize("how", ["the backend", "the module", "the step"])
def test_a_compiled_model_trains_as_under_inductor(cuda, how):
    compile_model = partial(
        torch.compile, options={"deterministic": True}
    )  # No reduction is chosen by timing.
    expected = train(cuda, compile_model)[0]
    if how == "the backend":
        found, _fast, _ = train(cuda, partial(compile_model, backend="infinirt"))
        stats = backend.stats()
    elif how == "the module":
        found, fast, _ = train(cuda, lambda model: rt.graphed(compile_model(model)))
        stats = fast.stats()
    else:
        found, _, step = train(cuda, compile_model, rt.graphed)
        stats = step.stats()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert stats.replays >= (STEPS - 3) * (1 if how == "the step" else 2) - 2, stats


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_model_under_aot_autograd_trains_as_it_does_alone(place, is_whole):
    compile_model = lambda model: torch.compile(model, backend="aot_eager")
    prepare = compile_model if is_whole else lambda model: rt.graphed(compile_model(model))
    with compat.without_donated_buffers():
        found, fast, step = train(place, prepare, rt.graphed if is_whole else lambda step: step)
        stats = (step if is_whole else fast).stats()
        assert have_same_bits(found, train(place, compile_model)[0])
    assert stats.replays >= (STEPS - 3) * (1 if is_whole else 2) - 2, stats
