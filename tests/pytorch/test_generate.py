import os

import pytest
import torch

import infinirt_core as rt
from tests.pytorch.support import counts, reasons, small_llama

transformers = pytest.importorskip("transformers")


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model")
def test_the_example_continues_a_text_with_real_weights(place):
    from examples.pytorch.generate import generate

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(place)
    prompt, graphed = (
        tokenizer("one, two, three,", return_tensors="pt").input_ids.to(place),
        rt.graphed(model),
    )
    tokens, _ = generate(model, graphed, prompt, 6)
    assert tokenizer.decode(tokens) == " four, five, six," and counts(graphed) == (1, 4, 1)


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
