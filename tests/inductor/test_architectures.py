"""Public architectures, made small, with random weights: the backend is no further from float32 than Inductor."""

from copy import deepcopy

import pytest
import torch

from tests.inductor.support import error_of, widened
from tests.pytorch.support import have_same_bits

transformers = pytest.importorskip("transformers")

SHAPE = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 1003}
WIDE = SHAPE | {"intermediate_size": 520, "pad_token_id": 0}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 64}
FULL = GROUPED | {"layer_types": ["full_attention"] * 2}
TWO_HALVES = SHAPE | {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 520,
    "decoder_ffn_dim": 520,
}
PICTURES = WIDE | {"image_size": 64}
# These take a step over a static cache.
DECODERS = {
    "cohere": GROUPED, "gemma": GROUPED, "gemma2": FULL | {"attn_logit_softcapping": None}, "gemma3_text": FULL, "glm": GROUPED, "gpt2": SHAPE,
    "gpt_neox": WIDE, "granite": GROUPED, "llama": GROUPED, "mistral": GROUPED | {"sliding_window": None},
    "olmo2": GROUPED, "opt": SHAPE | {"ffn_dim": 520, "word_embed_proj_dim": 256}, "phi": GROUPED, "phi3": GROUPED,
    "qwen2": GROUPED, "qwen3": GROUPED, "stablelm": GROUPED, "starcoder2": GROUPED,
}  # fmt: skip
ENCODERS = {
    "albert": WIDE, "bart": TWO_HALVES, "bert": WIDE, "clip_text_model": WIDE, "dinov2": PICTURES,
    "distilbert": SHAPE, "modernbert": WIDE, "roberta": WIDE, "t5": SHAPE | {"num_decoder_layers": 2}, "vit": PICTURES,
}  # fmt: skip
# The CPU compiles each kernel for seconds.
ON_CPU = "qwen3", "gpt2", "bert", "t5"


def build(name, place, dtype):
    """A model, and the arguments of a call with padding."""
    config = transformers.AutoConfig.for_model(name, **(DECODERS | ENCODERS)[name])
    kind = transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModel
    model = kind.from_config(config, dtype=dtype).to(place).eval()
    tokens, mask = torch.randint(3, 1000, (3, 21), device=place), torch.ones(3, 150, device=place).long()
    mask[1, 1:6] = 0
    if name in DECODERS:
        cache = transformers.StaticCache(config=config, max_cache_len=150)
        model(tokens[:, :20], attention_mask=mask[:, :20], past_key_values=cache)
        positions = torch.full((3, 1), 20, device=place)
        return model, {
            "input_ids": tokens[:, 20:].clone(),
            "attention_mask": mask,
            "position_ids": positions,
            "past_key_values": cache,
        }
    if hasattr(config, "image_size") and model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(3, 3, 64, 64).to(place, dtype)}
    targets = (
        {"decoder_input_ids": tokens[:, :5].clone(), "use_cache": False} if config.is_encoder_decoder else {}
    )
    return model, {"input_ids": tokens, "attention_mask": mask[:, :21].clone(), **targets}


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
def test_no_further_from_float32_than_inductor(compiler, name):
    if compiler.place == "cpu" and name not in ON_CPU:
        pytest.skip("it runs on a GPU")
    dtype = torch.float16 if len(name) % 3 == 0 else torch.bfloat16
    model, given = build(name, compiler.place, dtype)

    def two_steps(call, given):
        """The second reads what the first has cached."""
        return torch.stack([call(**given)[0] for _ in range(2)])

    exact = two_steps(*widened((model, given)))
    theirs = two_steps(torch.compile(model) if compiler.place == "cuda" else model, deepcopy(given))
    compiled = compiler(model)
    ours, *again = (two_steps(compiled, deepcopy(given)) for _ in range(3))
    print(f"{name}: {error_of(ours, exact) / error_of(theirs, exact):.2f} of the error, {compiler.names}")
    assert error_of(ours, exact) <= 1.05 * error_of(theirs, exact)
    assert all(have_same_bits(each, ours) for each in again)
    assert {"linear", "attention"} <= set(compiler.names)
