"""`backend="infinirt"` against Inductor at its best, in PyTorch's graph.

The architectures are public, and the weights random. Each of Inductor's settings has a process of its own, with empty
caches, and so has ours. Ours is timed through its public calls, with their checks and their copies in and out, which
PyTorch's bare replay has not. A decode step has a static cache of 576 tokens, which is half full.
"""

import os
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import geometric_mean, median
from time import perf_counter

import infinirt_core as rt
from tests.benchmarks import models
from tests.benchmarks.harness import INDUCTOR, OURS, Result, alone, beside_others, forking
from tests.benchmarks.models import LLAMA, QWEN3, classifier, decoder, encoder, from_transformers

FILLED, ROUNDS = 280, 3
BARE, GRAPHED, PEER = "backend alone", "rt.graphed", "torch.cuda.graph"
# The window of 512 tokens is left out, as the cache is no longer.
GEMMA = {
    "vocab_size": 262144, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "layer_types": ["full_attention"] * 18,
}  # fmt: skip
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
WHISPER = {
    "d_model": 768, "decoder_layers": 12, "decoder_attention_heads": 12, "decoder_ffn_dim": 3072,
    "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072,
}  # fmt: skip

# In each side's process: what it has set up.
held = {}


def whisper():
    """A step of the decoder, which also attends to 1,500 frames."""
    import torch
    import transformers

    model = from_transformers("whisper", "AutoModelForSpeechSeq2Seq", **WHISPER)

    def inputs(batch):
        halves = [transformers.StaticCache(config=model.config, max_cache_len=each) for each in (448, 1500)]
        frames = torch.randn(batch, 1500, 768, device="cuda", dtype=torch.bfloat16)
        given = {"encoder_outputs": (frames,), "past_key_values": transformers.EncoderDecoderCache(*halves)}
        model(decoder_input_ids=torch.randint(1000, (batch, 200), device="cuda"), use_cache=True, **given)
        lengths = [layer.cumulative_length for layer in halves[0].layers]
        given |= {"decoder_input_ids": torch.randint(1000, (batch, 1), device="cuda"), "use_cache": True}
        given["decoder_position_ids"] = torch.full((batch, 1), 200, device="cuda")
        return given, lambda: (torch._foreach_zero_(lengths), torch._foreach_add_(lengths, 200))

    return model, inputs


# Each has a model, a batch and a target. The kernels were tuned on the first five.
TRANSFORMERS = {
    "Qwen3-0.6B decode": (partial(decoder, "qwen3", QWEN3, FILLED), 1, 1.6),
    "Qwen3-0.6B decode, batch 8": (partial(decoder, "qwen3", QWEN3, FILLED), 8, 2),
    "Llama-3.2-1B decode": (partial(decoder, "llama", LLAMA, FILLED), 1, 1.25),
    "BERT-base": (partial(encoder, "bert"), 1, 2),
    "T5-small": (partial(encoder, "t5"), 1, 2),
    "Whisper-small decode": (whisper, 1, 1),
    "GPT-2 decode": (partial(decoder, "gpt2", {}, FILLED), 1, 1),
    "Gemma-3-270M decode": (partial(decoder, "gemma3_text", GEMMA, FILLED), 1, 1),
    "ViT-base": (partial(encoder, "vit"), 1, 1),
    "MiniLM": (partial(encoder, "bert", **MINILM), 1, 1),
}
OTHERS = {
    "ResNet-50": (partial(classifier, "resnet50"), 1, 0.99),
    "BERT-base, batch 64": (partial(encoder, "bert"), 64, 0.99),
}


def set_up(label, side, folder):
    """In the side's own process, as are the next two. Give the seconds of compiling, and the error against float32."""
    import torch
    from torch.utils._pytree import tree_leaves

    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, INFINIRT_CACHE_DIR=folder, TRITON_CACHE_DIR=folder)
    torch.set_grad_enabled(False)
    build, batch, _ = (TRANSFORMERS | OTHERS)[label]
    torch.manual_seed(0)
    model, inputs = build()
    given, reset = inputs(batch)
    compiled = torch.compile(
        model, **{"backend": "infinirt"} if side == OURS else {"options": INDUCTOR[side]}
    )
    graphed, start = rt.graphed(compiled), perf_counter()
    compiled(**given)
    seconds = perf_counter() - start
    # With early launch, a combined kernel of PyTorch 2.11's reads the cache before its wait. In a second call, what
    # it may find too soon is right already.
    reset()
    result = tree_leaves(compiled(**given))[0].float()
    held.update(given=given, reset=reset, compiled=compiled, graphed=graphed, result=result)
    if side != OURS:
        graph = models.pytorchs_graph(partial(compiled, **given))[0]
        held["calls"] = {PEER: graph.replay}
    reset()
    return seconds, result.cpu().numpy()


def in_float32(label):
    import torch
    from torch.utils._pytree import tree_leaves

    from tests.inductor.support import widened

    build, batch, _ = (TRANSFORMERS | OTHERS)[label]
    torch.manual_seed(0)
    model, inputs = build()
    given, _ = inputs(batch)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return tree_leaves(model.float()(**widened(given)))[0].cpu().numpy()


def add_ours(is_bare_too):
    """Replays must give the first call's bits, through the timing of their schedules too."""
    from torch.utils._pytree import tree_leaves

    calls = {GRAPHED: held["graphed"], BARE: held["compiled"]} if is_bare_too else {GRAPHED: held["graphed"]}
    for call in calls.values():
        for _ in range(16):
            held["reset"]()
            assert tree_leaves(call(**held["given"]))[0].float().equal(held["result"])
    assert held["graphed"].stats().replays > 10, held["graphed"].stats()
    held["calls"] = {name: partial(call, **held["given"]) for name, call in calls.items()}
    held["reset"]()
    return [line for line in held["graphed"].explain().splitlines() if "early" in line or "µs" in line]


def take_turn():
    return models.timed(held["calls"], held["reset"])


def profile():
    """Each kernel's share of a replay. Early kernels overlap, so a share runs from the previous kernel's end."""
    import torch

    held["reset"]()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.cuda._sleep(10**7)  # The profiler slows the host, which must be ahead of the GPU.
        held["calls"][GRAPHED]()
        torch.cuda.synchronize()
    on_gpu = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    ends = sorted((each.time_range.end, each.name[:40]) for each in on_gpu)
    shares, by_name = [(name, end - before) for (before, _), (end, name) in pairwise(ends)], defaultdict(list)
    for name, share in shares:
        by_name[name].append(share)
    largest = sorted(by_name.items(), key=lambda each: -sum(each[1]))[:8]
    middle = ", ".join(f"{name[:24]} {share:.1f}" for name, share in shares[len(shares) // 2 :][:16])
    return [*(f"{len(times)} of {name}: {sum(times):.0f} µs" for name, times in largest), f"midway: {middle}"]


def compile_sides(label, sides, folder):
    """The seconds and the error in percent, for each side that compiles and whose result is right."""
    from numpy.linalg import norm

    started = {each: side.submit(set_up, label, each, f"{folder}/{each}") for each, side in sides.items()}
    exact, seconds, errors = sides[OURS].submit(in_float32, label).result(), {}, {}
    for each, future in started.items():
        if each != OURS and future.exception():
            print(f"{label}: {each} fails: {future.exception()!r:.300}")
            continue
        seconds[each], result = future.result()
        errors[each] = float(100 * norm(result - exact) / norm(exact))
    right = {each: error for each, error in errors.items() if error < 2 * errors["default"]}
    print(*(f"{label}: {each} is wrong by {errors[each]}%\n" for each in errors.keys() - right), end="")
    assert OURS in right, errors
    return seconds, right


def workload(label):
    # The sides inherit the imports. PyTorch's usual check for a GPU starts CUDA, which a fork cannot inherit.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch._inductor.compile_fx  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        context = forking(needs_gpu=True)
        sides = {each: stack.enter_context(ProcessPoolExecutor(1, context)) for each in (OURS, *INDUCTOR)}
        with beside_others():
            seconds, errors = compile_sides(label, sides, folder)
        own_error = errors.pop(OURS)
        yield Result(f"{label}: error", own_error, errors, None, unit="%")
        yield Result(f"{label}: compiling", seconds[OURS], {"tuned": seconds["tuned"]}, 1 / 1.5, unit="s")
        with alone():
            print(f"{label}:", *sides[OURS].submit(add_ours, True).result(), sep="\n    ")
            turns = [(each, sides[each].submit(take_turn).result()) for each in [OURS, *errors] * ROUNDS]
            time_of = lambda side, call: median(times[call] for each, times in turns if each == side)
            peers = {each: time_of(each, PEER) for each in errors}
            yield Result(f"{label}: step", time_of(OURS, GRAPHED), peers, (TRANSFORMERS | OTHERS)[label][2])
            yield Result(f"{label}: backend alone", time_of(OURS, BARE), peers, None)
            print(*sides[OURS].submit(profile).result(), sep="\n")
            best = sides[min(peers, key=peers.get)]
            best.submit(add_ours, False).result()
            yield Result(f"{label}: graphed Inductor", best.submit(take_turn).result()[GRAPHED], peers, None)


def summary(results):
    ratios = [each.ratio for each in results if each.name.removesuffix(": step") in TRANSFORMERS]
    for name, measure, target in (("geometric mean", geometric_mean, 1.7), ("worst", min, 1)):
        if ratios:
            yield Result(
                f"compiled: {name} of {len(ratios)}", 1.0, {"Inductor": measure(ratios)}, target, unit=""
            )


WORKLOADS = {models.key_of(label): partial(workload, label) for label in TRANSFORMERS | OTHERS}
