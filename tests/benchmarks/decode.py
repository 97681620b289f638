"""The decode example on Qwen3-0.6B's shape, with random bf16 weights, against transformers."""

import copy
import tempfile
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import transformers
from torch._inductor.compile_fx import compile_fx

import infinirt_core as rt
from examples.decode.generate import Generator
from tests.benchmarks.harness import Result, alone, race
from tests.examples import reference

CACHE, TOKENS, PROMPT = 576, 512, [9707]
PEER = "torch.compile"
BEST_SETTINGS = {"coordinate_descent_tuning": True}


def compiled_generation(model, backend):
    """A function that generates `TOKENS` tokens by one graph of the compiled step, with no host round trip."""
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE)
    token = torch.tensor([PROMPT], device=model.device)
    position = torch.zeros_like(token)

    @torch.no_grad()
    def step():
        logits = model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    step()
    replay = torch.compile(step, fullgraph=True, backend=backend)
    for _ in range(3):
        replay()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replay()
    eager, replay = step, graph.replay

    def generate(replay=replay, count=TOKENS):
        cache.reset()
        position.zero_()
        token.fill_(PROMPT[0])
        for _ in range(count):
            replay()
        return token.item()

    assert generate(count=1) == generate(eager, 1)
    return generate


def check_logits(ours, theirs):
    """Ours must be as near to float32 arithmetic on these weights as transformers in bf16 is."""
    tokens, positions = np.random.default_rng(0).integers(0, 151936, 560).tolist(), [0, 3, 64, 300, 550]
    found, in_bf16 = (
        reference.our_logits(ours, tokens, positions),
        reference.their_logits(theirs, tokens, positions),
    )
    exact = reference.their_logits(copy.deepcopy(theirs).float(), tokens, positions)
    errors = reference.relative_errors(found, exact), reference.relative_errors(in_bf16, exact)
    print(
        f"logits against float32 at positions {positions}: ours {errors[0]}, transformers in bf16 {errors[1]}"
    )
    assert (errors[0] < errors[1]).all() and reference.relative_errors(found, in_bf16).max() < 0.05


def run():
    with tempfile.TemporaryDirectory() as folder:
        theirs = reference.save_random_model(folder, "bfloat16", "cuda", **reference.QWEN3_06B)
        model = reference.load(folder, rt.device("nvidia"), CACHE)
    check_logits(model, theirs)
    generators = {"graph": Generator(model), "optimize=False": Generator(model, optimize=False)}
    generators["eager"] = Generator(model, graph=False)

    def generate(generator):
        return list(generator.generate(PROMPT, TOKENS))

    first, *others = map(generate, generators.values())
    assert all(tokens == first for tokens in others)
    print(generators["graph"].executable.explain(), flush=True)
    contenders = {name: partial(generate, generator) for name, generator in generators.items()}
    with ExitStack() as stack:

        def inductor(graph, inputs):
            compiled = compile_fx(graph, inputs, config_patches=BEST_SETTINGS)
            stack.enter_context(
                alone()
            )  # The kernels are tuned at their first run, which needs the GPU alone.
            return compiled

        times = race(contenders | {PEER: compiled_generation(theirs, inductor)}, 5, TOKENS)
    ours, plain = times["graph"], times["optimize=False"]
    yield Result("decode, a token", ours, {PEER: times[PEER]}, 2, others={"our eager calls": times["eager"]})
    yield Result("decode, the optimiser's share", ours, {"plain graph": plain}, None)


WORKLOADS = {"qwen3": run}
