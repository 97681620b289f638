"""The decode example's choice of a token, on logits that the tests set."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

import infinirt_core as rt
from examples.decode.sampling import Sampling
from examples.decode.tuning import tune

VOCABULARY = 2500
SIZES = {"hidden": 8, "inner": 8, "heads": 1, "kv_heads": 1, "head_dim": 8, "vocabulary": VOCABULARY}


def draw(device, logits, samplings, position=0):
    tuning = tune(SimpleNamespace(**SIZES, has_head_norm=False, config={}), device.type, "float32", 32)
    count = len(samplings)
    records = device.asarray(np.stack([each.record() for each in samplings]))
    slots, positions = device.asarray(np.arange(count), "int32"), device.full(count, position, "int32")
    tokens, emitted = device.zeros((count, 32), "int32"), device.zeros((count, 32), "int32")
    rows = device.asarray(np.tile(logits, (count, 1)), "float32")
    device.stream().launch(
        device.compile(tuning.source).kernel("advance"), count, tuning.row_threads,
        records, device.zeros(count, "int32"), slots, rows, positions, tokens, emitted,
    )  # fmt: skip
    return emitted.numpy()[:, position + 1]


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.7, 0.9), (1.5, 0.3), (0.3, 0.99)])
def test_draws_follow_transformers_distribution(device, temperature, top_p):
    logits, count = np.random.default_rng(0).normal(0, 3, VOCABULARY).astype("float32"), 4000
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits)[None])
    expected = count * TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    tokens = draw(device, logits, [Sampling(temperature, top_p, seed) for seed in range(count)])
    found = np.bincount(tokens, minlength=VOCABULARY)
    assert not found[expected == 0].any()
    is_common = expected >= 10
    found, expected = (np.append(each[is_common], each[~is_common].sum()) for each in (found, expected))
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected)).all()


def test_a_draw_depends_on_its_seed_and_position(device):
    flat, samplings = np.zeros(VOCABULARY), [Sampling(1, seed=seed) for seed in (0, 1, 2**64 - 1, 0)]
    first, later = draw(device, flat, samplings), draw(device, flat, samplings, position=1)
    assert first[0] == first[3] and len({*first, *later}) == 6


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1e-30), Sampling(5, top_p=1e-30)])
def test_the_extremes_take_the_likeliest_token(device, sampling):
    logits = np.random.default_rng(0).normal(-50, 3, VOCABULARY)
    logits[::7] = -np.inf
    assert draw(device, logits, [sampling]) == logits.argmax()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_numbers_still_give_a_token(device, value):
    assert 0 <= draw(device, np.full(VOCABULARY, value), [Sampling(1, 0.5)]) < VOCABULARY


@pytest.mark.parametrize(
    "bad", [(-1, 1, 0), (np.nan, 1, 0), (1, 0, 0), (1, 1.5, 0), (1, 1, -1), (1, 1, 2**64)]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(rt.ArgumentError, match="must be"):
        Sampling(*bad)
