"""PyTorch models behind `graphed`, against PyTorch's own graph.

The architectures are public, and the weights random. Ours is timed through the public call, so its replay has
the copies in and out, which PyTorch's bare replay has not.
"""

import gc
from contextlib import nullcontext
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter
from unittest.mock import patch

import infinirt_core as rt
from tests.benchmarks.harness import OURS, Result, alone, beside_others, race

CALLS, ROUNDS, MIB = 20, 5, 1 << 20
QWEN3 = {
    "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
LLAMA = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "tie_word_embeddings": True,
}  # fmt: skip


def from_transformers(name, kind="AutoModel", **shape):
    import torch
    import transformers

    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(name, **shape)
        return getattr(transformers, kind).from_config(config, dtype=torch.bfloat16).eval()


def decoder(name, shape, filled=4):
    """Each of these gives a model, and a function from the batch to its inputs and what restores them."""
    import torch
    import transformers

    model = from_transformers(name, "AutoModelForCausalLM", **shape)

    def inputs(batch):
        cache = transformers.StaticCache(config=model.config, max_cache_len=576)
        model(torch.randint(1000, (batch, filled), device="cuda"), past_key_values=cache, use_cache=True)
        lengths = [layer.cumulative_length for layer in cache.layers]
        given = {"input_ids": torch.randint(1000, (batch, 1), device="cuda"), "past_key_values": cache}
        given |= {"position_ids": torch.full((1, 1), filled, device="cuda"), "use_cache": True}
        return given, lambda: (torch._foreach_zero_(lengths), torch._foreach_add_(lengths, filled))

    return model, inputs


def encoder(name, **shape):
    import torch

    def inputs(batch):
        given = {"input_ids": torch.randint(1000, (batch, 64), device="cuda")}
        if name == "t5":
            given |= {"decoder_input_ids": given["input_ids"][:, :16].clone(), "use_cache": False}
        if name == "vit":
            given = {}
        if name in ("clip", "vit"):
            given["pixel_values"] = torch.randn(batch, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
        return given, lambda: None

    return from_transformers(name, **shape), inputs


def classifier(name):
    import timm
    import torch

    model = timm.create_model(name).to("cuda", torch.float16, memory_format=torch.channels_last)

    def inputs(batch):
        images = torch.randn(batch, *model.default_cfg["input_size"], device="cuda", dtype=torch.float16)
        return {"x": images.contiguous(memory_format=torch.channels_last)}, lambda: None

    for module in model.modules():  # Without statistics that fit the weights, the results overflow.
        module.momentum = 1.0
    model(**inputs(8)[0])
    return model.eval(), inputs


MODELS = {
    "Qwen3-0.6B decode": partial(decoder, "qwen3", QWEN3),
    "Llama-3.2-1B decode": partial(decoder, "llama", LLAMA),
    "BERT-base": partial(encoder, "bert"),
    "T5-small": partial(encoder, "t5"),
    "CLIP": partial(encoder, "clip"),
    "Inception v3": partial(classifier, "inception_v3"),
    "ResNet-50": partial(classifier, "resnet50"),
}


def schedule_of(graphed):
    return [line for line in graphed.explain().splitlines()[1:] if "chain" in line or "µs" in line]


def memory_in_use():
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return (torch.cuda.memory_reserved() + rt.device("nvidia").memory_stats().in_use) / MIB


def pytorchs_graph(call, has_eager_path=True):
    """transformers takes a slower path when it sees a capture. Hiding that gives the peer our kernels."""
    import torch

    before, graph = memory_in_use(), torch.cuda.CUDAGraph()
    hiding = patch("torch.cuda.is_current_stream_capturing", bool) if has_eager_path else nullcontext()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()), hiding:
        graph.result = call()
    return graph, memory_in_use() - before


def capture_ours(graphed, given):
    before = memory_in_use()
    for _ in range(3):
        graphed(**given)
    assert graphed.stats().captures == 1, graphed.stats()
    return memory_in_use() - before


def check(graphed, plain, given, reset):
    """Through the timing trial too, which runs both schedules."""
    from tests.pytorch.support import have_same_bits

    reset()
    expected = plain(**given)
    assert expected[0].isfinite().all()
    for _ in range(12):
        reset()
        assert have_same_bits(graphed(**given), expected), graphed.explain()


def timed(contenders, reset):
    import torch

    def batch(call):
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()

    settle = lambda: (reset(), torch.cuda.synchronize())
    return race({name: partial(batch, call) for name, call in contenders.items()}, ROUNDS, CALLS, settle)


def first_calls(label, model, given, reset):
    """In eager calls. The first is a plain call under watch, and the second is captured."""
    import torch

    def seconds(call):
        start = perf_counter()
        call(**given)
        torch.cuda.synchronize()
        return perf_counter() - start

    reset()
    eager = median(seconds(model) for _ in range(5))
    pairs = [(seconds(graphed), seconds(graphed)) for graphed in map(rt.graphed, [model] * 3)]
    first, second = (median(times) / eager for times in zip(*pairs, strict=True))
    others = {"first": first, "second": second, "eager µs": eager * 1e6}
    yield Result(f"{label}: first two calls", first + second, {}, limit=20, others=others, unit="calls")


def large_batch(label, model, inputs):
    given, reset = inputs(64)
    model(**given)
    theirs = pytorchs_graph(partial(model, **given))[1]
    ours = capture_ours(graphed := rt.graphed(model), given)
    check(graphed, model, given, reset)
    return Result(f"{label}: memory at batch 64", ours, {"torch.cuda.graph": theirs}, 1 / 1.25, unit="MiB")


def workload(label, build):
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with beside_others():
        model, inputs = build()
        given, reset = inputs(1)
        graphed = rt.graphed(model)
        graphed(**given)  # A plain call, which captures nothing yet.
        graph, their_memory = pytorchs_graph(partial(model, **given))
        unhidden = pytorchs_graph(partial(model, **given), False)[0]
        peers = {"torch.cuda.graph": graph.replay, "as it comes": unhidden.replay}
    with alone():
        # The peers are timed first in a process that has no graph of ours, and count at their best.
        before = timed(peers, reset)
        our_memory = capture_ours(graphed, given)
        check(graphed, model, given, reset)
        times = timed({OURS: partial(graphed, **given), **peers}, reset)
        yield Result(
            f"{label}: replay", times[OURS], {each: min(times[each], before[each]) for each in peers}, 0.99
        )
        print(f"{label}:", *schedule_of(graphed), sep="\n    ")
        assert graphed.stats().captures == 1 and graphed.stats().eager <= 2, graphed.stats()
        yield Result(f"{label}: memory", our_memory, {"torch.cuda.graph": their_memory}, 1 / 1.25, unit="MiB")
        yield from first_calls(label, model, given, reset)
    with beside_others():
        yield large_batch(label, model, inputs)


def summary(results):
    """Ratios, as one's own figure against a peer of one."""
    ratios = [result.ratio for result in results if result.name.endswith(": replay")]
    for name, measure, target in (
        ("geometric mean", geometric_mean, 1.2),
        ("best", max, 1.6),
        ("worst", min, 0.99),
    ):
        if ratios:
            yield Result(
                f"models: replay, {name} of {len(ratios)}", 1.0, {"PyTorch": measure(ratios)}, target, unit=""
            )


def key_of(label):
    return label.lower().replace(",", "").replace(" ", "-")


WORKLOADS = {key_of(name): partial(workload, name, build) for name, build in MODELS.items()}
