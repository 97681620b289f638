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
from examples.decode.sampling import Sampling
from examples.decode.serve import Server
from tests.benchmarks.harness import Result, alone, race
from tests.examples import reference

CACHE, TOKENS, PROMPT = 576, 512, [9707]
PEER = "torch.compile"
# A batch of one is all reductions, which the first setting tunes. The second chooses among matrix products.
BEST_SETTINGS = {1: {"coordinate_descent_tuning": True}}
BEST_SETTINGS[8] = BEST_SETTINGS[1] | {"max_autotune_gemm": True}


def compiled_generation(model, batch, stack):
    """A function that generates `TOKENS` tokens by one graph of the compiled step, with no host round trip."""

    def inductor(graph, inputs):
        compiled = compile_fx(graph, inputs, config_patches=BEST_SETTINGS[batch])
        stack.enter_context(alone())  # The kernels are tuned at their first run, which needs the GPU alone.
        return compiled

    cache = transformers.StaticCache(model.config, max_cache_len=CACHE)
    token = torch.tensor([PROMPT] * batch, device=model.device)
    position = torch.zeros_like(token)

    @torch.no_grad()
    def step():
        logits = model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    step()
    replay = torch.compile(step, fullgraph=True, backend=inductor)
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
        return token[0].item()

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


def load(slots):
    with tempfile.TemporaryDirectory() as folder:
        theirs = reference.save_random_model(folder, "bfloat16", "cuda", **reference.QWEN3_06B)
        return reference.load(folder, rt.device("nvidia"), CACHE, slots), theirs


def prefills(generator):
    """A prompt of `TOKENS` tokens up to the first new one, in chunks and as one eager step for each token."""
    model, stream = generator.model, generator.stream
    prompt, slot = (
        np.random.default_rng(1).integers(0, 151936, TOKENS).tolist(),
        model.device.zeros(1, "int32"),
    )

    def in_chunks():
        generator.prefiller.start(stream, 0, prompt)
        model.step(stream, slot)
        return model.logits.numpy(stream)

    def in_steps():
        model.start(stream, 0, prompt)
        for _ in prompt:
            model.step(stream, slot)
        return model.logits.numpy(stream)

    assert reference.relative_errors(in_chunks(), in_steps()).max() < 1e-3
    return {"chunks": in_chunks, "steps": in_steps}


def batch_of_one(stack):
    model, theirs = load(1)
    check_logits(model, theirs)
    peer = compiled_generation(theirs, 1, stack)
    generators = {"graph": Generator(model), "optimize=False": Generator(model, optimize=False)}
    generators["eager"] = Generator(model, graph=False)

    def generate(generator, **options):
        return list(generator.generate(PROMPT, TOKENS, **options))

    first, *others = map(generate, generators.values())
    assert all(tokens == first for tokens in others)
    contenders = {name: partial(generate, generator) for name, generator in generators.items()}
    contenders["top-p"] = partial(generate, generators["graph"], sampling=Sampling(0.8, 0.9))
    times = race(contenders | prefills(generators["graph"]) | {PEER: peer}, 5, TOKENS)
    ours, plain = times["graph"], times["optimize=False"]
    others = {"with top-p": times["top-p"], "our eager calls": times["eager"]}
    yield Result("decode, a token", ours, {PEER: times[PEER]}, 2.7, others=others)
    yield Result("decode, the optimiser's share", ours, {"plain graph": plain}, None)
    yield Result("prefill, a token of 512", times["chunks"], {"our eager steps": times["steps"]}, 10)


def batch_of_eight(stack):
    model, theirs = load(8)
    peer = compiled_generation(theirs, 8, stack)
    server, prompts = Server(model), [[PROMPT[0] + number] for number in range(8)]

    def serve():
        return list(server.serve(prompts, TOKENS))

    answer = [token for number, token in serve() if number == 5]
    assert answer == list(Generator(model).generate(prompts[5], TOKENS))
    times = race({"ours": serve, PEER: peer}, 3, TOKENS)
    yield Result("decode, a step of batch 8", times["ours"], {PEER: times[PEER]}, 2)


def run(workload):
    with ExitStack() as stack:
        yield from workload(stack)


WORKLOADS = {"qwen3": partial(run, batch_of_one), "qwen3-batch-8": partial(run, batch_of_eight)}
