import inspect

import torch
from torch.utils._pytree import tree_leaves


def have_same_bits(first, second):
    """For the tensors of two results."""
    pairs = zip(
        *([each for each in tree_leaves(side) if torch.is_tensor(each)] for side in (first, second)),
        strict=True,
    )
    return all(
        a.shape == b.shape and a.dtype == b.dtype and torch.equal(_bytes(a), _bytes(b)) for a, b in pairs
    )


def _bytes(tensor):
    return tensor.resolve_conj().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def counts(graphed):
    stats = graphed.stats()
    return stats.captures, stats.replays, stats.eager


def reasons(graphed):
    return " | ".join(graphed.stats().reasons)


def for_any_place(without=()):
    """The tests of graphed models that take the `place` fixture, but for those that use one of these words."""
    from tests.pytorch import test_buckets, test_graphed_models

    without += ("refuses_padding",)  # That check needs a graph whose nodes can be listed.
    found = vars(test_graphed_models) | vars(test_buckets)
    return {
        name: test
        for name, test in found.items()
        if name.startswith("test_")
        and "place" in inspect.signature(test).parameters
        and not any(word in inspect.getsource(test) for word in without)
    }


def small_llama(place, dtype=torch.float32):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config).to(place, dtype).eval()


def small_bert(place):
    import transformers

    config = transformers.BertConfig(
        vocab_size=96, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    return transformers.BertModel(config).to(place).eval()
