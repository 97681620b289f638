"""transformers' `generate` behind `graphed`, against its own static cache and compile.

The architectures are public, and the weights random. A figure is a whole request's time over its new tokens.
Every request has a prompt of another length, and in the rows for new lengths none has been seen before.
"""

import random
from copy import deepcopy
from functools import partial
from itertools import cycle, repeat
from time import perf_counter

import infinirt_core as rt
from tests.benchmarks.harness import OURS, Result, alone, beside_others, race
from tests.benchmarks.models import LLAMA, QWEN3, schedule_of

TOKENS, REQUESTS, ROUNDS, WARM_UPS = 64, 4, 5, 30
# Both sides get a cache of this length, so that the peer compiles once.
LENGTHS, CACHE = range(66, 193), 256
BUCKETS = {"T": [96, 128, 192]}
STATIC = {"cache_implementation": "static", "max_cache_len": CACHE}
GREEDY = {"do_sample": False}
SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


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


def workload(label, name, shape, batch, options, target=None, place="cuda"):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.device(place):
        config = transformers.AutoConfig.for_model(name, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    compiled = partial(deepcopy(model).generate, **options, **STATIC)
    with beside_others():
        start = perf_counter()
        request(partial(shortened, compiled), model, batch, LENGTHS[0])
        compile_seconds = perf_counter() - start
    with alone():
        yield from measured(label, model, batch, options, target, compiled, compile_seconds)


def measured(label, model, batch, options, target, compiled, compile_seconds):
    exact, padded = rt.graphed(model), rt.graphed(model, buckets=BUCKETS)
    contenders = {
        OURS: partial(exact.generate, **options),
        "buckets": partial(padded.generate, **options),
        "compiled": compiled,
    }
    # Those that recur are spread evenly, so that each bucket has some.
    recurring = list(LENGTHS[:: len(LENGTHS) // 8])
    new = [each for each in random.Random(0).sample(LENGTHS, len(LENGTHS)) if each not in recurring]
    warm_up = {}
    for each, generate in contenders.items():
        start = perf_counter() - compile_seconds * (each == "compiled")
        for length in recurring * (1 if each == "compiled" else WARM_UPS):
            request(partial(shortened, generate), model, batch, length)
        warm_up[each] = perf_counter() - start
    check_tokens(contenders[OURS], model, batch, options, [*recurring[:2], new.pop()])
    check_choices(contenders["buckets"], model, batch, options, new.pop())

    def serve(generate, lengths):
        for _ in range(REQUESTS):
            request(generate, model, batch, next(lengths))

    for kind, lengths in (("recurring", recurring), ("new", new)):
        # cuDNN plans its attention once for each length, so a new one must be new to all.
        streams = repeat(iter(lengths)) if lengths is new else map(cycle, repeat(lengths))
        serving = {each: partial(serve, generate, next(streams)) for each, generate in contenders.items()}
        times = race(serving, ROUNDS, REQUESTS * TOKENS)
        peers = {"compiled": times["compiled"]}
        yield Result(f"{label}: {kind} lengths", times[OURS], peers, target)
        yield Result(f"{label}: {kind} lengths, buckets", times["buckets"], peers, target)
    yield Result(f"{label}: warm-up", warm_up[OURS], {"compiled": warm_up["compiled"]}, None, unit="s")
    print(f"{label}:", exact.stats(), padded.stats(), *schedule_of(exact), sep="\n    ")


def shortened(generate, *args, **options):
    """Warming up is mostly for the prompts, so its requests stop early, in a cache of the same length."""
    return generate(*args, **options | STATIC | {"max_new_tokens": 4, "min_new_tokens": 4})


WORKLOADS = {
    "qwen3-0.6b": partial(workload, "Qwen3-0.6B generate", "qwen3", QWEN3, 1, GREEDY, 1.8),
    "qwen3-0.6b-sampled": partial(workload, "Qwen3-0.6B generate, sampled", "qwen3", QWEN3, 1, SAMPLED),
    "qwen3-0.6b-batch-8": partial(workload, "Qwen3-0.6B generate, batch 8", "qwen3", QWEN3, 8, GREEDY),
    "llama-3.2-1b": partial(workload, "Llama-3.2-1B generate", "llama", LLAMA, 1, GREEDY),
}
