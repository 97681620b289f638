"""What is kept between requests: padding, caches, threads and memory."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from weakref import ref

import pytest
import torch
import transformers

import infinirt_core as rt
from tests.pytorch.support import reasons, small_bert
from tests.transformers.support import CACHE, both, language_model, prompt, serve, t5


def shapes_seen(model):
    """Those of the tokens that the model is called with, from now on, apart from replays."""
    shapes, embedding = set(), model.get_input_embeddings()
    forward = embedding.forward
    embedding.forward = lambda ids: (shapes.add(tuple(ids.shape)), forward(ids))[1]
    return shapes


def disturb(model, amount):
    """Make a prompt's logits depend on how long it is."""
    forward = model.model.norm.forward
    model.model.norm.forward = lambda x: forward(x) + amount * (x.shape[1] == 16)


@pytest.mark.parametrize(("amount", "options"), [(0.5, {}), (1e-6, {"return_dict_in_generate": True})])
def test_padding_that_changes_the_result_is_not_used(place, amount, options):
    model = language_model(place)
    disturb(model, amount)
    fast, _ = serve(model, [prompt(place, 5, 3) for _ in range(3)], do_sample=True, **options)
    shapes = shapes_seen(model)
    fast.generate(**prompt(place, 5, 3), max_new_tokens=1, **options)
    assert shapes == {(3, 5)}


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ({}, {"do_sample": True, "repetition_penalty": 1.2}),
        ({"name": "mistral", "sliding_window": 12}, {"num_beams": 2, "return_dict_in_generate": True}),
        ({"name": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, {}),
    ],
)
def test_a_cache_grows_only_as_it_fills(place, extra, options, monkeypatch):
    monkeypatch.setattr("infinirt_transformers.request._SHORTEST_CACHE", 8)
    monkeypatch.setattr("infinirt_transformers.request._FIRST_TOKENS", 2)
    model, prompts = language_model(place, **extra), [prompt(place, length, 2) for length in (5, 6)]
    fast, _ = serve(model, prompts, max_new_tokens=14, min_new_tokens=14, **options)
    nbytes = fast.graphed._kept.slots.nbytes()
    fast.generate(
        **prompts[0], max_new_tokens=2000, stopping_criteria=[lambda ids, _: ids[:, 0] >= 0], **options
    )
    assert fast.graphed._kept.slots.nbytes() == nbytes


def test_in_half_precision_a_small_model_is_padded_only_to_the_programs_buckets(place):
    model = language_model(place, dtype=torch.bfloat16)
    shapes = shapes_seen(model)
    rt.graphed(model).generate(**prompt(place, 5, 3), max_new_tokens=2)
    assert shapes == {(3, 5), (3, 1)}
    rt.graphed(model, buckets={"B": [6], "T": [10]}).generate(**prompt(place, 5, 3), max_new_tokens=2)
    assert {(6, 10), (6, 1)} <= shapes


@pytest.mark.parametrize("buckets", [{"S": [4]}, {"T": [0]}, {"B": 4}])
def test_wrong_buckets_are_refused(buckets):
    with pytest.raises(rt.ArgumentError, match="buckets"):
        rt.graphed(language_model("cpu"), buckets=buckets)


def test_a_hook_sees_no_padding_and_no_spare_step(place):
    model, seen = language_model(place), []
    model.model.norm.register_forward_hook(lambda module, args, result: seen.append(result.shape))
    both(model, rt.graphed(model), prompt(place, 5, 3), do_sample=True, eos_token_id=list(range(2, 60)))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_threads_generate_at_once_and_leave_their_arguments_alone(place):
    model, prompts = language_model(place), [prompt(place, 3 + each, 1 + each % 2) for each in range(12)]
    fast, before = rt.graphed(model), deepcopy(prompts)
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda each: fast.generate(**each, max_new_tokens=8), prompts))
    torch.testing.assert_close(prompts, before)
    torch.testing.assert_close(found, [model.generate(**each, max_new_tokens=8) for each in prompts])
    assert fast.stats().replays > fast.stats().eager


def test_a_request_may_fail_or_make_another_midway(place):
    model, inner = language_model(place), prompt(place, 4)
    fast, expected = rt.graphed(model), model.generate(**inner, max_new_tokens=3)

    def ask_again(input_ids, scores):
        assert torch.equal(fast.generate(**inner, max_new_tokens=3), expected)
        return input_ids[:, -1] < 0

    both(model, fast, prompt(place, 6), stopping_criteria=[ask_again])
    captures = fast.stats().captures
    with pytest.raises(ZeroDivisionError):
        fast.generate(**prompt(place, 9), max_new_tokens=4, stopping_criteria=[lambda *_: 1 / 0])
    both(model, fast, prompt(place, 5))
    assert fast.stats().captures == captures


def test_new_weights_and_modes_are_followed(place):
    model = language_model(place)
    fast, _ = serve(model, [prompt(place, 5)] * 3)
    model.load_state_dict(language_model(place).state_dict())
    with torch.inference_mode():
        both(model, fast, prompt(place, 5))
    both(model, fast, prompt(place, 5))
    fast.double()
    # The graphs that choose tokens use no weights, and stay, with the least that PyTorch's pool can hold.
    assert fast.stats().graphs <= 2 and fast.stats().nbytes < 4096 + (2 << 20) * (place == "cuda")
    both(model, fast, prompt(place, 5))


def test_idle_caches_stay_within_max_bytes(place):
    fast = rt.graphed(language_model(place), max_bytes=100_000)
    for length in (100, 200, 400, 300, 50):
        fast.generate(**prompt(place, length), max_new_tokens=2, eos_token_id=list(range(96)))
        assert 0 < fast.graphed._kept.slots.nbytes() <= 100_000
    fast.clear()
    assert fast.stats().nbytes == fast.stats().graphs == 0


@pytest.mark.parametrize("build", [language_model, t5])
def test_all_memory_goes_with_the_model(place, build):
    fast, _ = serve(build(place), [prompt(place, 5)] * 3)
    cache = fast.graphed._kept.slots._idle[0].slot._tensors()[0]
    watched = [ref(each.untyped_storage()) for each in (cache, next(fast.parameters()))]
    gc.disable()
    try:
        del fast, cache
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


def test_copies_generate_too(place):
    model = language_model(place)
    fast, _ = serve(model, [prompt(place, 5)], {"buckets": {"T": [8]}})
    for copied in (deepcopy(fast), pickle.loads(pickle.dumps(fast)), rt.graphed(fast)):
        assert copied.stats().graphs == 0
        both(model, copied, prompt(place, 5))
        assert copied.stats().replays and copied.explain()


def test_a_frozen_model_captures_no_more(place):
    model = language_model(place)
    fast, _ = serve(model, [prompt(place, 5)] * 3)
    fast.freeze()
    captures = fast.stats().captures
    both(model, fast, prompt(place, 5, 2))
    assert fast.stats().captures == captures and "frozen" in reasons(fast)


def test_a_tokenizers_output_passes_as_it_is(place):
    model = small_bert(place)
    tokenizer = transformers.BertTokenizer(
        {word: index for index, word in enumerate(["[PAD]", "[UNK]", "a", "b"])}
    )
    fast = rt.graphed(model, dims={"*": ("B", "T")}, buckets={"B": [2], "T": [8]})
    encode = lambda *texts: tokenizer(list(texts), padding=True, return_tensors="pt").to(place)
    fast.prepare(encode("a b", "a"))
    for inputs in (encode("a"), encode("b b a", "b")):
        torch.testing.assert_close(fast(inputs).last_hidden_state, model(**inputs).last_hidden_state)
    assert (fast.stats().replays, fast.stats().eager) == (2, 0), reasons(fast)


def test_a_model_that_fails_with_a_static_cache_still_generates(place):
    model = language_model(place)
    attention = model.model.layers[0].self_attn
    forward = attention.forward

    def refuse_static(*args, **kwargs):
        if kwargs[CACHE].is_compileable:
            raise TypeError
        return forward(*args, **kwargs)

    attention.forward, fast = refuse_static, rt.graphed(model)
    with pytest.warns(rt.EagerWarning, match="the model raises TypeError"):
        both(model, fast, prompt(place, 5), {})
    with pytest.raises(RuntimeError, match="indices"):
        fast.generate(torch.ones(1, 3, device=place), max_new_tokens=2)


def test_strict_allows_new_shapes_and_refuses_a_request_that_cannot_be_replayed(place):
    fast = rt.graphed(language_model(place, dtype=torch.bfloat16), strict=True)
    for length in range(3, 15):
        fast.generate(**prompt(place, length), max_new_tokens=1)
    with pytest.raises(rt.StateError, match="no cache"):
        fast.generate(**prompt(place, 3), max_new_tokens=2, use_cache=False)


def test_requests_that_never_find_their_cache_are_told(place, monkeypatch):
    monkeypatch.setattr("infinirt_transformers.generate._MOST_MISSES", 2)
    fast = rt.graphed(t5(place, torch.bfloat16))
    with pytest.warns(rt.EagerWarning, match="give `buckets`"):
        for length in (3, 4, 5):
            fast.generate(**prompt(place, length), max_new_tokens=1)
