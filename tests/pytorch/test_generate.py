import os

import pytest
import torch

import infinirt_core as rt
from tests.pytorch.support import reasons, small_llama

transformers = pytest.importorskip("transformers")


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model")
def test_the_example_answers_with_real_weights(place, capsys):
    from examples.pytorch.generate import main

    main(["What is the capital of France?", "--tokens", "7"])
    answer, stats = capsys.readouterr().out.splitlines()
    assert answer == "The capital of France is Paris." and "replays=0" not in stats


def test_transformers_own_loop_drives_a_graphed_forward(place):
    model, prompt = small_llama(place), torch.tensor([[3, 4, 5]], device=place)
    options = {
        "max_new_tokens": 12,
        "min_new_tokens": 12,
        "cache_implementation": "static",
        "disable_compile": True,
    }
    expected = model.generate(prompt, **options)
    model.forward = rt.graphed(model.forward)
    assert torch.equal(model.generate(prompt, **options), expected)
    assert model.forward.stats().replays >= 8, reasons(model.forward)
