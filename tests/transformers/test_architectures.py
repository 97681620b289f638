import pytest
import torch
import transformers

import infinirt_core as rt
from tests.pytorch.support import reasons
from tests.transformers.support import STATIC, both, downloads, language_model, prompt, serve, t5

TWO = {"num_hidden_layers": 2}
MODELS = {
    "mistral": {"sliding_window": 8},
    "gemma3_text": TWO | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {"num_local_experts": 4},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "max_position_embeddings": 32, "init_std": 0.3},
}


@pytest.mark.parametrize("name", MODELS)
def test_decoders(place, name):
    prompts = [prompt(place, length, 2) for length in (3, 20, 7, 8, 7)]
    fast, plain_calls = serve(language_model(place, name, **MODELS[name]), prompts, max_new_tokens=12)
    assert plain_calls <= 1, reasons(fast)


def test_a_sliding_window_keeps_transformers_bits(place):
    model = language_model(place, "mistral", torch.bfloat16, sliding_window=6)
    fast, options = rt.graphed(model), {"return_dict_in_generate": True, "output_logits": True}
    for length in (3, 9):
        expected, found = both(model, fast, prompt(place, length, 2), **options)
        assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))


def test_a_recurrent_state_is_kept_and_reordered(place):
    model = language_model(place, "lfm2", **TWO, layer_types=["conv", "full_attention"])
    serve(model, [prompt(place, length) for length in (5, 7, 4)], num_beams=2)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_one_decoding_graph_serves_an_encoders_many_lengths(place, options):
    prompts = [prompt(place, length, 2) for length in (5, 9, 7, 12)]
    fast, plain_calls = serve(t5(place), prompts, min_new_tokens=8, **options)
    assert plain_calls == 1, reasons(fast)  # The encoder's.


def test_a_decoder_that_would_make_its_own_mask(place):
    shape = dict.fromkeys(["encoder_layers", "decoder_layers"], 1) | {
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    config = transformers.BartConfig(vocab_size=96, d_model=32, init_std=0.3, **shape)
    model = transformers.BartForConditionalGeneration(config).to(place).eval()
    assert serve(model, [prompt(place, length) for length in (5, 9, 7, 12)], min_new_tokens=7)[1] <= 2


def test_lora_adapters_change_with_each_request(place):
    peft = pytest.importorskip("peft")
    config = lambda: peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", lora_alpha=64)
    model = peft.get_peft_model(language_model(place), config(), adapter_name="a")
    model.add_adapter("b", config())
    fast, inputs, seen = rt.graphed(model.to(place).eval()), prompt(place, 6, 2), set()
    for name in "ab" * 4:
        fast.set_adapter(name)
        before = fast.stats()
        seen.add(str(both(model, fast, inputs)[1]))
    assert fast.stats().eager == before.eager, reasons(fast)
    with fast.disable_adapter():
        seen.add(str(both(model, fast, inputs)[1]))
    seen.add(str(both(model, fast, inputs, adapter_names=["a", "b"])[1]))
    assert len(seen) == 4


@downloads
def test_whisper_with_real_weights(place):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    del model.model.encoder.layers[1:]  # They would take most of the time.
    inputs = {"input_features": torch.randn(1, 80, 3000, device=place)}
    serve(model.to(place), [inputs], language="en", max_new_tokens=5, min_new_tokens=5)


def test_a_pipeline_takes_the_graphed_model(place):
    model = language_model(place)
    words = {f"w{index}": index for index in range(94)}
    tokenizer = transformers.BertTokenizer(
        words | {"[UNK]": 94, "abcdef": 95}, cls_token="w1", sep_token="w3", pad_token="w0"
    )
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    fast, options = rt.graphed(model), {"max_new_tokens": 8, "do_sample": False, "stop_strings": ["w93 w93"]}
    expected, found = (
        transformers.pipeline("text-generation", each, tokenizer=tokenizer, device=place)(
            "w5 w6", tokenizer=tokenizer, **options, **extra
        )
        for each, extra in ((model, STATIC), (fast, {}))
    )
    assert found == expected and fast.stats().replays > 8 and "own loop" not in reasons(fast)
