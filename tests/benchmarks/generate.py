"""transformers' `generate` behind `graphed`, against its own static cache and compile.

The architectures are public, and the weights random. A figure is a whole request's time over its new tokens.
Every request has a prompt of another length, and in the rows for new lengths none has been seen before.
Each side has a process of its own.
"""

import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from time import perf_counter

import infinirt_core as rt
from tests.benchmarks.harness import OURS, Result, alone, beside_others, race
from tests.benchmarks.models import LLAMA, QWEN3, schedule_of

TOKENS, REQUESTS, ROUNDS, WARM_UPS = 64, 3, 3, 16
# Both sides get a cache of this length, so that the peer compiles once.
LENGTHS, CACHE = range(66, 193), 256
# Those that recur are spread evenly, so that each bucket has some.
RECURRING = list(LENGTHS[:: len(LENGTHS) // 8])
NEW = [each for each in random.Random(0).sample(LENGTHS, len(LENGTHS)) if each not in RECURRING]
PADDED, BACKEND, PEER = "buckets", "backend", "compiled"
BUCKETS = {"T": [96, 128, 192]}
STATIC = {"cache_implementation": "static", "max_cache_len": CACHE}
GREEDY = {"do_sample": False}
SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}

# In each side's process: what it has set up.
held = {}


def request(generate, model, batch, length):
    """It has an end token to look for, as real ones do, and never reaches it."""
    import torch

    ids = torch.randint(3, model.config.vocab_size, (batch, length), device=model.device)
    lengths = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    return generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=2, pad_token_id=0, **lengths).cpu()


def check_tokens(ours, model, batch, options, lengths):
    import torch

    for length in lengths:
        found = []
        for generate in (ours, partial(model.generate, **options, **STATIC, disable_compile=True)):
            torch.manual_seed(length)
            found.append(request(generate, model, batch, length))
        assert torch.equal(*found), f"the tokens differ for a prompt of {length}"


def check_choices(ours, model, batch, options, length):
    """Padding rounds otherwise, and random weights leave many near ties. Each token must be one of those."""
    tokens = request(ours, model, batch, length).to(model.device)
    logits = model(tokens[:, :-1]).logits[:, length - 1 :].float()
    least = logits.topk(options.get("top_k", 1) + 1).values[..., -1]  # One of them may be the end token.
    assert (logits.gather(2, tokens[:, length:, None])[..., 0] >= least - 0.1 * logits.std()).all()


def set_up(side, name, shape, batch, options, place):
    """In the side's own process, as are the next two. It returns the seconds of the first request."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.device(place):
        config = transformers.AutoConfig.for_model(name, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model(torch.ones(1, 8, dtype=torch.long, device=place))  # It starts the libraries.
    served = model if side == PEER else rt.graphed(model, **{"buckets": BUCKETS} if side == PADDED else {})
    own = {PEER: STATIC, BACKEND: {"compile_config": transformers.CompileConfig(backend="infinirt")}}
    generate = partial(served.generate, **options, **own.get(side, {}))
    held.update(model=model, served=served, generate=generate, batch=batch, options=options)
    start = perf_counter()
    # Only what compiles. Ours times its schedules, so the rest waits until it is alone.
    serve(RECURRING[:1] * (side in (PEER, BACKEND)), True)
    return perf_counter() - start


def serve(lengths, is_short=False):
    generate = partial(shortened, held["generate"]) if is_short else held["generate"]
    for length in lengths:
        request(generate, held["model"], held["batch"], length)


def check(side):
    given = held["generate"], held["model"], held["batch"], held["options"]
    if side == OURS:
        check_tokens(*given, [*RECURRING[:2], NEW[-1]])
    else:
        check_choices(*given, NEW[-1])
    return held["served"].stats(), *schedule_of(held["served"])


def workload(label, name, shape, batch, options, target=None, place="cuda"):
    with ExitStack() as stack:
        context = get_context("spawn")
        sides = {
            each: stack.enter_context(ProcessPoolExecutor(1, context))
            for each in (OURS, PADDED, BACKEND, PEER)
        }
        with beside_others():
            given = name, shape, batch, options, place
            started = {each: side.submit(set_up, each, *given) for each, side in sides.items()}
            warm_up = {each: future.result() for each, future in started.items()}
        stack.enter_context(alone())
        for each, side in sides.items():
            start = perf_counter()
            side.submit(serve, RECURRING * (1 if each == PEER else WARM_UPS), True).result()
            warm_up[each] += perf_counter() - start
        for each in (OURS, PADDED, BACKEND):
            print(f"{label}, {each}:", *sides[each].submit(check, each).result(), sep="\n    ")

        def take_turn(side, lengths):
            side.submit(serve, list(islice(lengths, REQUESTS))).result()

        for kind, lengths in (("recurring", RECURRING), ("new", NEW)):
            turns = {each: partial(take_turn, side, cycle(lengths)) for each, side in sides.items()}
            times = race(turns, ROUNDS, REQUESTS * TOKENS)
            yield Result(f"{label}: {kind} lengths", times[OURS], {PEER: times[PEER]}, target)
            yield Result(f"{label}: {kind} lengths, buckets", times[PADDED], {PEER: times[PEER]}, target)
            yield Result(
                f"{label}: {kind} lengths, backend", times[BACKEND], {PEER: times[PEER]}, target and 5
            )
        yield Result(f"{label}: warm-up", warm_up[OURS], {PEER: warm_up[PEER]}, None, unit="s")
        yield Result(f"{label}: warm-up, backend", warm_up[BACKEND], {PEER: warm_up[PEER]}, None, unit="s")


def shortened(generate, *args, **options):
    """Warming up is mostly for the prompts, so its requests stop early, in a cache of the same length."""
    return generate(*args, **options | STATIC | {"max_new_tokens": 4, "min_new_tokens": 4})


WORKLOADS = {
    "qwen3-0.6b": partial(workload, "Qwen3-0.6B generate", "qwen3", QWEN3, 1, GREEDY, 1.8),
    "qwen3-0.6b-sampled": partial(workload, "Qwen3-0.6B generate, sampled", "qwen3", QWEN3, 1, SAMPLED),
    "qwen3-0.6b-batch-8": partial(workload, "Qwen3-0.6B generate, batch 8", "qwen3", QWEN3, 8, GREEDY),
    "llama-3.2-1b": partial(workload, "Llama-3.2-1B generate", "llama", LLAMA, 1, GREEDY),
}
