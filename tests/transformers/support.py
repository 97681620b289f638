import os

import pytest
import torch
import transformers

import infinirt_core as rt

STATIC = {"cache_implementation": "static", "disable_compile": True}
CACHE = (
    "cache"
    if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__
    else "past_key_values"
)
downloads = pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model")


def language_model(place, name="llama", dtype=torch.float32, **extra):
    shape = {
        "vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8,
        "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(name, **shape | extra)
    return transformers.AutoModelForCausalLM.from_config(config).to(place, dtype).eval()


def t5(place, dtype=torch.float32):
    config = transformers.T5Config(
        vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4, decoder_start_token_id=0,
        initializer_factor=3.0,
    )  # fmt: skip
    return transformers.T5ForConditionalGeneration(config).to(place, dtype).eval()


def prompt(place, length, rows=1):
    """Each row after the first is padded on the left."""
    mask = (torch.arange(length) >= torch.arange(rows)[:, None] % length).long()
    return {
        "input_ids": (torch.randint(3, 96, (rows, length)) * mask).to(place),
        "attention_mask": mask.to(place),
    }


def random_state(place):
    return torch.get_rng_state() if place == "cpu" else torch.cuda.get_rng_state()


def both(model, fast, inputs, reference=STATIC, **options):
    """Their results, whose tokens are equal, as are the states in which they leave the generator."""
    results, states, seed = [], [], int(torch.randint(1 << 30, ()))
    for each, extra in ((model, reference), (fast, {})):
        torch.manual_seed(seed)
        results.append(each.generate(**inputs, **{"max_new_tokens": 8} | options | extra))
        states.append(random_state(model.device.type))
    expected, found = (getattr(each, "sequences", each) for each in results)
    assert torch.equal(found, expected) and torch.equal(*states)
    return results


def serve(model, prompts, graphing=(), **options):
    """Check each request, and return the graphed model and the plain calls that it made in the last."""
    fast = rt.graphed(model, **dict(graphing))
    for inputs in prompts:
        before = fast.stats()
        both(model, fast, inputs, **options)
    assert fast.stats().replays > before.replays, fast.stats()
    return fast, fast.stats().eager - before.eager
