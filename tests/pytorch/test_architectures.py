"""Public architectures, with random weights: no replay may differ from the plain call by a bit."""

import pytest
import torch

import infinirt_core as rt
from tests.pytorch.support import have_same_bits, reasons

REPLAYS = 100
TIMM = [
    "convnext_tiny", "deit_small_distilled_patch16_224", "densenet121", "efficientnet_b0", "maxvit_tiny_tf_224",
    "mixer_s16_224", "mobilenetv3_large_100", "regnety_008", "res2net50_26w_4s", "swin_tiny_patch4_window7_224",
    "hrnet_w18_small", "vit_small_patch16_224",
]  # fmt: skip
NARROW = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 4}
# Each has its published shape, or NARROW's, and three layers.
TRANSFORMERS = {
    "albert": {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
    "bart": {"decoder_layers": 3},
    "bloom": {"hidden_size": 1024, "n_head": 16},
    "deberta-v2": {},
    "distilbert": {},
    "gemma2": NARROW,
    "gpt2": {},
    "gpt_neox": NARROW,
    "mistral": NARROW,
    "modernbert": {},
    "opt": {},
    "phi3": NARROW,
    "roberta": {},
}
# TorchScript makes a tensor on the CPU for it, unseen.
EAGER = {"deberta-v2"}


def from_timm(name):
    model = pytest.importorskip("timm").create_model(name).to("cuda", torch.bfloat16).eval()
    return model, lambda: {
        "x": torch.randn(2, *model.default_cfg["input_size"], device="cuda", dtype=torch.bfloat16)
    }


def from_transformers(name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=3, **TRANSFORMERS[name])
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config).to(torch.bfloat16).eval()

    def inputs():
        mask = torch.arange(48, device="cuda") < torch.randint(44, 52, (2, 1), device="cuda")
        return {"input_ids": torch.randint(5, 1000, (2, 48), device="cuda"), "attention_mask": mask.long()}

    return model, inputs


@pytest.mark.parametrize("name", [*TIMM, *TRANSFORMERS])
def test_replays_have_the_plain_calls_bits(cuda, name):
    model, inputs = (from_timm if name in TIMM else from_transformers)(name)
    graphed = rt.graphed(model)
    for _ in range(REPLAYS + 8):
        given = inputs()
        result, expected = graphed(**given), model(**given)
        assert have_same_bits(result, expected) and expected[0].isfinite().all()
    assert graphed.stats().replays >= REPLAYS or name in EAGER, reasons(graphed)
