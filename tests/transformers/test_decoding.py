"""`generate` gives transformers' tokens for each way of decoding, and replays them."""

import pytest
import torch
import transformers

import infinirt_core as rt
from tests.pytorch.support import reasons
from tests.transformers.support import CACHE, STATIC, both, language_model, prompt, serve

SAMPLE = {"do_sample": True}
WAYS = {
    "greedy": {},
    "warpers": SAMPLE | {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.02, "typical_p": 0.95},
    "penalties": {"repetition_penalty": 1.5, "min_new_tokens": 4, "eos_token_id": list(range(2, 40))},
    "suppressed": SAMPLE | {"suppress_tokens": list(range(50)), "begin_suppress_tokens": [60, 61]},
    "early ends": SAMPLE | {"eos_token_id": list(range(2, 50)), "max_new_tokens": 20},
    "in Python": {"no_repeat_ngram_size": 1, "bad_words_ids": [[5], [6, 7]], "forced_eos_token_id": 2},
    "several each": SAMPLE | {"num_return_sequences": 2},
}


@pytest.mark.parametrize("way", WAYS)
def test_prompts_of_changing_length_and_batch_are_replayed_whole(place, way):
    prompts = [prompt(place, *shape) for shape in ((5, 3), (9, 4), (7, 3), (6, 4), (11, 3))]
    fast, plain_calls = serve(language_model(place), prompts, **WAYS[way])
    assert plain_calls == 0, reasons(fast)


@pytest.mark.parametrize("options", [{}, SAMPLE | {"num_return_sequences": 2}])
def test_beams(place, options):
    prompts = [prompt(place, length, 2) for length in (5, 9, 7, 6)]
    fast, plain_calls = serve(language_model(place), prompts, num_beams=3, **options)
    assert plain_calls == 0, reasons(fast)


def test_a_prompt_may_come_alone_or_as_a_tokenizers_output(place):
    model, inputs = language_model(place), prompt(place, 5)
    fast, expected = rt.graphed(model), model.generate(**inputs, max_length=9)
    assert torch.equal(fast.generate(inputs["input_ids"], max_length=9), expected)
    assert torch.equal(fast.generate(transformers.BatchEncoding(inputs), max_length=9), expected)


def test_streamers_and_stopping_criteria_see_what_they_see_in_transformers(place):
    class Listener:
        def __init__(self):
            self.heard = []

        def put(self, tokens):
            self.heard.append(tokens)

        def end(self):
            self.heard.append(torch.tensor(-1))

        def __call__(self, input_ids, scores):
            self.heard.append(input_ids)
            return input_ids[:, -1] % 3 == 0

    model = language_model(place)
    fast = rt.graphed(model)
    for length in (4, 6, 5):
        inputs, heard = prompt(place, length, 3), []
        for each in (model, fast):
            torch.manual_seed(length)
            listener = Listener()
            each.generate(
                **inputs, **SAMPLE, max_new_tokens=30, streamer=listener, stopping_criteria=[listener]
            )
            heard.append([each.tolist() for each in listener.heard])
        assert heard[0] == heard[1] and len(heard[0]) < 60
    assert fast.stats().replays > fast.stats().eager


def test_a_processor_of_the_programs_runs_at_each_step(place):
    def count_up(input_ids, scores):
        return scores.index_fill_(1, input_ids[0, -1:] % 90 + 3, 1e3)

    serve(language_model(place), [prompt(place, 4), prompt(place, 6)], logits_processor=[count_up])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"output_hidden_states": True}])
def test_what_is_returned_has_transformers_bits_and_outlives_later_requests(place, options):
    model = language_model(place)
    fast = rt.graphed(model)
    options = (
        options | STATIC | {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    )
    pairs = [both(model, fast, prompt(place, 5, 2), {"max_cache_len": 128}, **options) for _ in range(4)]
    for expected, found in pairs:
        assert type(found) is type(expected) and list(found) == list(expected)
        for name in found.keys() - {CACHE}:
            torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0)
        assert torch.equal(found[CACHE].layers[0].keys[:, :, :12], expected[CACHE].layers[0].keys[:, :, :12])
    assert fast.stats().replays > 16


@pytest.mark.parametrize("extra", [{}, {"name": "mistral", "sliding_window": 6}])
def test_the_cache_that_is_returned_continues_a_conversation(place, extra):
    model = language_model(place, **extra)
    first = both(
        model, rt.graphed(model), prompt(place, 5), {}, return_dict_in_generate=True, min_new_tokens=8
    )
    turn = torch.cat([first[0].sequences, prompt(place, 3)["input_ids"]], 1)
    expected, found = (model.generate(turn, max_new_tokens=6, **{CACHE: each[CACHE]}) for each in first)
    assert type(first[1][CACHE]) is transformers.DynamicCache and torch.equal(found, expected)


def test_a_static_cache_of_the_programs_is_used_in_place(place):
    model, inputs = language_model(place), prompt(place, 5)
    fast, cache = rt.graphed(model), transformers.StaticCache(model.config, max_cache_len=16)
    found = fast.generate(**inputs, max_new_tokens=8, min_new_tokens=8, **{CACHE: cache})
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=8, min_new_tokens=8))
    assert cache.get_seq_length() == 12 and fast.stats().replays >= 5


def test_embeddings_as_the_prompt(place):
    prompts = [{"inputs_embeds": torch.randn(2, length, 32, device=place)} for length in (125, 126)]
    assert serve(language_model(place), prompts)[1] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"use_cache": False}, "no cache"), ({"prompt_lookup_num_tokens": 2}, "not greedy, sampled or beam")],
)
def test_the_rest_goes_through_transformers_and_is_told_once(place, options, cause):
    model = language_model(place)
    fast = rt.graphed(model)
    with pytest.warns(rt.EagerWarning, match=cause) as told:
        for _ in range(2):
            both(model, fast, prompt(place, 5), {}, **options)
    assert [each.filename.endswith("support.py") for each in told if cause in str(each.message)] == [True]
    assert fast.stats().replays == 0 and fast.stats().eager >= 4


def test_where_nothing_is_captured_it_is_transformers_own():
    model = language_model("cpu")
    fast = rt.graphed(model)
    both(model, fast, prompt("cpu", 5), {}, min_new_tokens=8)
    assert (fast.stats().eager, fast.stats().nbytes) == (8, 0) and reasons(fast).startswith(
        "it runs on the CPU"
    )


def test_a_compile_config_that_names_our_backend_compiles_the_steps_once(place, monkeypatch):
    compiled = []
    if place == "cpu":  # Inductor's C++ takes half a minute.
        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, inputs, **options: module)
    monkeypatch.setattr(
        "infinirt_core.libraries.torch.backend.Graphed",
        lambda *args, **options: compiled.append(rt.Graphed(*args, **options)) or compiled[-1],
    )
    torch.compiler.reset()
    config = transformers.CompileConfig(backend="infinirt")
    prompts = [prompt(place, length, 2) for length in (5, 9, 7, 6)]
    fast, plain_calls = serve(language_model(place), prompts, compile_config=config)
    assert (plain_calls, len(compiled)) == (0, 1), reasons(fast)
