"""`generate`, with prompts of changing length.

The widths are the published ones. All but the first have at most six layers, to keep the suite short. They are in single
precision, where a static cache and the default one choose the same tokens. Embeddings are not tied, since a random
model would then repeat its last token.
"""

import torch

from tests.benchmarks.jobs.checkpoints import SMOLLM2, TINY_DECODER, pretrained
from tests.benchmarks.jobs.job import job

QWEN3 = {
    "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
}  # fmt: skip
SHALLOW = {"num_hidden_layers": 6}


def generation(requests=8, needs=""):
    return job(requests, f"transformers.generation.utils transformers.modeling_layers {needs}", by_hand=False)


def decoder(env, name, shape, **options):
    shape = env.size(shape, TINY_DECODER) | {
        "tie_word_embeddings": False,
        "pad_token_id": 0,
        "eos_token_id": 2,
    }
    return pretrained(env, "ForCausalLM", name, **shape, **options)


def prompts(env, batch=1):
    """Padded on the left."""
    length = env.between(*env.size((16, 96), (6, 14)))
    starts = torch.tensor([0] + [env.between(0, length // 2) for _ in range(batch - 1)], device=env.place)
    mask = (torch.arange(length, device=env.place) >= starts[:, None]).long()
    return {"input_ids": (env.randint(1000, batch, length) + 3) * mask, "attention_mask": mask}


def serving(env, model, batch=1, **options):
    options["max_new_tokens"] = env.size(24, 6)
    return lambda inputs: model.generate(**inputs, **options).tolist(), lambda: (prompts(env, batch),)


@generation(4)
def greedy(env):
    """Qwen3-0.6B."""
    model = decoder(env, "qwen3", QWEN3)
    model.get_input_embeddings().weight.normal_()  # Small ones drown in so many layers, and one token repeats.
    return serving(env, env.graphed(model))


@generation()
def sampling(env):
    """SmolLM2 on four prompts, with the usual logits processors."""
    model = env.graphed(decoder(env, "llama", SMOLLM2 | SHALLOW))
    return serving(env, model, 4, do_sample=True, temperature=0.7, top_p=0.9, repetition_penalty=1.1)


@generation()
def beams(env):
    return serving(env, env.graphed(decoder(env, "llama", SMOLLM2 | SHALLOW)), num_beams=4)


@generation()
def sliding_window(env):
    """Gemma 3 270M, with a window that some prompts fill and others do not."""
    shape = SHALLOW | {
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    }
    kinds = ["sliding_attention"] * env.size(5, 1) + ["full_attention"]
    return serving(
        env,
        env.graphed(decoder(env, "gemma3_text", shape, sliding_window=env.size(64, 12), layer_types=kinds)),
    )


@generation()
def mixture_of_experts(env):
    """Granite 3.0 1B-A400M."""
    shape = SHALLOW | {
        "vocab_size": 49152,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_attention_heads": 16,
    }
    shape |= {"num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8}
    return serving(env, env.graphed(decoder(env, "granitemoe", shape)))


@generation(needs="peft")
def lora(env):
    """Each request names one of two adapters."""
    import peft

    config = lambda: peft.LoraConfig(
        "CAUSAL_LM", target_modules=["q_proj", "v_proj"], lora_alpha=64, init_lora_weights=False
    )
    model = peft.get_peft_model(decoder(env, "llama", SMOLLM2 | SHALLOW), config(), "a")
    model.add_adapter("b", config())
    model = env.graphed(model.to(env.place).eval())
    generate, prompt = serving(env, model)

    def serve(adapter, inputs):
        model.set_adapter(adapter)
        return generate(inputs)

    return serve, lambda: ("ab"[env.between(0, 1)], *prompt())


@generation()
def t5(env):
    """T5-small."""
    shape = env.size(
        {}, {"vocab_size": 1024, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    )
    model = pretrained(env, "ForSeq2SeqLM", "t5", **shape, decoder_start_token_id=0)
    model.lm_head = torch.nn.Linear(
        model.config.d_model, model.config.vocab_size, bias=False, device=env.place
    )
    return serving(env, env.graphed(model), 2)


@generation(needs="transformers.models.whisper.modeling_whisper")
def whisper(env):
    """Whisper tiny, on 30 seconds of features."""
    shape = env.size(
        {}, {"d_model": 48, "encoder_layers": 1, "decoder_layers": 2, "max_source_positions": 50}
    )
    model = env.graphed(
        pretrained(env, "ForSpeechSeq2Seq", "whisper", **shape, init_std=0.1, tie_word_embeddings=False)
    )
    serve = lambda features: model.generate(features, max_new_tokens=env.size(24, 6)).tolist()
    return serve, lambda: (env.randn(1, 80, 2 * model.config.max_source_positions),)
