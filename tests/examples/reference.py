"""Random checkpoints, and transformers as the reference for the decode example."""

import numpy as np
import torch
import transformers

from examples.decode.checkpoint import Checkpoint
from examples.decode.model import Model

QWEN3_06B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}


def save_random_model(folder, dtype, place="cpu", shard="5GB", **config):
    torch.manual_seed(0)
    with torch.device(place):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=getattr(torch, dtype)
        )
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=shard)
    return model.eval()


def their_logits(model, tokens, positions):
    with torch.no_grad():
        kept = torch.tensor(positions, device=model.device)
        return (
            model(torch.tensor([tokens], device=model.device), logits_to_keep=kept)
            .logits[0]
            .float()
            .cpu()
            .numpy()
        )


def our_logits(model, tokens, positions):
    """The tokens between those positions go in as chunks."""
    stream, slots, found = model.device.default_stream, model.device.zeros(len(tokens), "int32"), []
    model.start(stream, 0, tokens)
    for last, position in zip([-1, *positions], positions, strict=False):
        if position > last + 1:
            model.prefill(stream, slots[: position - last - 1])
        model.step(stream, slots[:1])
        found.append(model.logits[0].numpy())
    return np.array(found)


def relative_errors(found, expected):
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def load(folder, device, capacity, slots=1):
    return Model(Checkpoint(str(folder)), device, capacity, slots)
