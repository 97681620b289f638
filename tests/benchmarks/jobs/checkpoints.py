"""transformers' models with random weights, and text for them. Only the jobs that call these need the package."""

import string
from itertools import product

WORDS = ["".join(each) for each in product(string.ascii_lowercase[:10], repeat=3)]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY_DECODER = TINY | {"vocab_size": 1024, "num_key_value_heads": 2, "head_dim": 16}
SMOLLM2 = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3,
}  # fmt: skip


def pretrained(env, kind, name, **shape):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(name, **shape)
    with torch.device(env.place):
        return getattr(transformers, f"AutoModel{kind}").from_config(config).to(env.place).eval()


def tokenizer(**options):
    import transformers

    options.setdefault("model_max_length", 512)
    return transformers.BertTokenizer(vocab={token: at for at, token in enumerate(TOKENS)}, **options)


def sentence(env, least=4, most=40):
    return " ".join(WORDS[each] for each in env.rng.integers(len(WORDS), size=env.between(least, most)))
