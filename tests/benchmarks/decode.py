"""The decode example on Qwen3-0.6B's shape, with random bf16 weights, against transformers.

Each side has a process of its own, since the driver slows every graph of a process that has used three streams.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
import transformers

import infinirt_core as rt
from examples.decode.generate import Generator
from examples.decode.sampling import Sampling
from examples.decode.serve import Server
from tests.benchmarks.harness import INDUCTOR, Result, alone, beside_others, race
from tests.examples import reference

CACHE, TOKENS, PROMPT = 576, 512, [9707]
TEXT, POSITIONS = np.random.default_rng(0).integers(0, 151936, 560).tolist(), [0, 3, 64, 300, 550]

# In each side's process: what it has set up, by name.
held = {}


def set_up_theirs(folder, batch, name):
    """Generation by one graph of the compiled step, with no host round trip."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    cache = transformers.StaticCache(model.config, max_cache_len=CACHE)
    token = torch.tensor([PROMPT] * batch, device=model.device)
    position = torch.zeros_like(token)

    @torch.no_grad()
    def step():
        logits = model(input_ids=token, position_ids=position, past_key_values=cache, use_cache=True).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    def generate(advance, count):
        cache.reset()
        position.zero_()
        token.fill_(PROMPT[0])
        for _ in range(count):
            advance()
        return token[0].item()

    step()
    with beside_others():
        compiled_step = torch.compile(step, fullgraph=True, options=INDUCTOR[name])
        for _ in range(3):
            compiled_step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            compiled_step()
        assert generate(graph.replay, 1) == generate(step, 1)
    held["compiled step"], held[name] = compiled_step, partial(generate, graph.replay, TOKENS)


def load_ours(folder, batch):
    held["model"] = reference.load(folder, rt.device("nvidia"), CACHE, batch)
    return reference.our_logits(held["model"], TEXT, POSITIONS)


def set_up_ours():
    model = held.pop("model")
    stream, slot = model.device.default_stream, model.device.zeros(1, "int32")

    def generate(generator, prompt=PROMPT, **options):
        generator.stream = stream
        return list(generator.generate(prompt, TOKENS, **options))

    if model.slots > 1:
        server, prompts = Server(model), [[PROMPT[0] + number] for number in range(model.slots)]
        server.stream = stream
        held["ours"] = lambda: list(server.serve(prompts, TOKENS))
        answer = [token for number, token in held["ours"]() if number == 5]
        assert answer == generate(Generator(model), prompts[5])
        return list(held)

    def in_chunks():
        generator.prefiller.start(stream, 0, TEXT[:TOKENS])
        model.step(stream, slot)
        return model.logits.numpy(stream)

    def in_steps():
        model.start(stream, 0, TEXT[:TOKENS])
        for _ in range(TOKENS):
            model.step(stream, slot)
        return model.logits.numpy(stream)

    held["ours"] = partial(generate, generator := Generator(model))
    held["plain graph"] = partial(generate, Generator(model, optimize=False))
    held["our eager calls"] = partial(generate, Generator(model, graph=False))
    first, *others = (each() for each in held.values())
    assert all(tokens == first for tokens in others)
    assert reference.relative_errors(in_chunks(), in_steps()).max() < 1e-3
    held["with top-p"] = partial(generate, generator, sampling=Sampling(0.8, 0.9))
    held["chunks"], held["our eager steps"] = in_chunks, in_steps
    return list(held)


def take_turn(name):
    held[name]()


def check_logits(found, theirs):
    """Ours must be as near to float32 arithmetic on these weights as transformers in bf16 is."""
    in_bf16 = reference.their_logits(theirs, TEXT, POSITIONS)
    exact = reference.their_logits(theirs.float(), TEXT, POSITIONS)
    errors = reference.relative_errors(found, exact), reference.relative_errors(in_bf16, exact)
    print(f"logits against float32 at {POSITIONS}: ours {errors[0]}, transformers in bf16 {errors[1]}")
    assert (errors[0] < errors[1]).all() and reference.relative_errors(found, in_bf16).max() < 0.05


def times_at(batch):
    """Our times, and the peers'."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ours, *theirs = (
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for _ in range(1 + len(INDUCTOR))
        )
        sides = dict(zip(INDUCTOR, theirs, strict=True))
        for side in (ours, *theirs):
            side.submit(load_module)
        model = reference.save_random_model(folder, "bfloat16", "cuda", **reference.QWEN3_06B)
        compiling = [side.submit(set_up_theirs, folder, batch, name) for name, side in sides.items()]
        check_logits(ours.submit(load_ours, folder, batch).result(), model)
        for each in compiling:
            each.result()
        with alone():
            sides |= dict.fromkeys(ours.submit(set_up_ours).result(), ours)
            turns = {name: partial(wait_for_turn, side, name) for name, side in sides.items()}
            times = race(turns, 3, TOKENS)
    peers = {name: times.pop(name) for name in INDUCTOR}
    return times, peers


def load_module():
    """A process imports this module to call it, which takes seconds."""


def wait_for_turn(side, name):
    side.submit(take_turn, name).result()


def batch_of_one():
    times, peers = times_at(1)
    others = {name: times[name] for name in ("with top-p", "our eager calls")}
    yield Result("decode, a token", times["ours"], peers, 2, others=others)
    yield Result("decode, the optimiser's share", times["ours"], {"plain graph": times["plain graph"]}, None)
    yield Result(
        "prefill, a token of 512", times["chunks"], {"our eager steps": times["our eager steps"]}, 10
    )


def batch_of_eight():
    times, peers = times_at(8)
    yield Result("decode, a step of batch 8", times["ours"], peers, 2)


WORKLOADS = {"qwen3": batch_of_one, "qwen3-batch-8": batch_of_eight}
