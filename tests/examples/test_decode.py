import json
import os

import numpy as np
import pytest
import torch
import transformers

import infinirt_core as rt
from examples.decode.checkpoint import Checkpoint, CheckpointError
from examples.decode.generate import Generator
from examples.decode.model import Model
from examples.decode.prefill import Prefiller
from examples.decode.sampling import Sampling
from examples.decode.serve import SLOTS, Server
from examples.decode.text import Text
from tests.examples.reference import load, our_logits, relative_errors, save_random_model, their_logits
from tests.support import run_python

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"vocab_size": 301, "hidden_size": 72, "intermediate_size": 3400, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.1}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "qwen3": {"model_type": "qwen3", "dtype": "bfloat16", "head_dim": 128, "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "dtype": "float16", "head_dim": 48, "rope_parameters": LLAMA3_ROPE},
    "sharded": {"model_type": "llama", "dtype": "float32", "head_dim": 64, "shard": "2MB"},
}
MODELS["qwen3"]["num_attention_heads"] = 4
# Rows this long take several sweeps, and so many take several waves of blocks.
MODELS["llama3"]["intermediate_size"] = 6600

needs_the_hub = pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model")


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèle ")
    save_random_model(folder, **SMALL | MODELS[request.param])
    return folder


def in_float32(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def test_logits_match_transformers(folder, device):
    tokens, positions = np.random.default_rng(0).integers(0, 301, 400).tolist(), [0, 1, 63, 64, 65, 398]
    found = our_logits(load(folder, device, 512), tokens, positions)
    assert relative_errors(found, their_logits(in_float32(folder), tokens, positions)).max() < 1e-3


def test_the_gpus_kernels_run_on_the_cpu(folder, cpu):
    tokens, positions = np.random.default_rng(0).integers(0, 301, 80).tolist(), [0, 1, 63, 64, 65, 78]
    model = Model(Checkpoint(str(folder)), cpu, 128, tuned_for="nvidia")
    expected = their_logits(in_float32(folder), tokens, positions)
    assert relative_errors(our_logits(model, tokens, positions), expected).max() < 1e-3
    with rt.checking():
        assert relative_errors(our_logits(model, tokens[:3], [0, 1]), expected[:2]).max() < 1e-3


def test_512_tokens_take_one_capture_and_511_launches(folder, device):
    model = load(folder, device, 576)
    replayed, eager = Generator(model), Generator(model, graph=False)
    tokens = list(replayed.generate([5, 6, 7], 512))
    assert tokens == list(eager.generate([5, 6, 7], 512))
    assert len(set(tokens)) > 1
    assert replayed.counts == {
        "prompt chunks": 1, "captures": 1, "instantiates": 1, "graph launches": 511, "eager steps": 1
    }  # fmt: skip
    assert list(replayed.generate([5, 6, 7], 512, stop=[tokens[9]])) == tokens[: tokens.index(tokens[9]) + 1]


def test_prompts_of_any_length_go_in_as_replayed_chunks(folder, device):
    model, tokens = (
        load(folder, device, 400, slots=2),
        np.random.default_rng(0).integers(0, 301, 399).tolist(),
    )
    prefiller, stream, found = Prefiller(model), device.stream(), []
    lengths = [1, 2, 9, 10, 34, 129, 130, 399]
    for length in lengths:
        prefiller.start(stream, 1, tokens[:length])
        model.step(stream, device.asarray([1], "int32"))
        found.append(model.logits[0].numpy())
    expected = their_logits(in_float32(folder), tokens, [length - 1 for length in lengths])
    assert relative_errors(np.array(found), expected).max() < 1e-3
    assert (prefiller.chunk.stats().captures, prefiller.chunk.stats().eager) == (4, 0)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, 0.8, seed=7)], ids=["greedy", "sampled"])
def test_each_prompt_of_a_changing_batch_gets_the_tokens_that_it_gets_alone(folder, device, sampling):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 301, length).tolist() for length in rng.permutation(11) * 3 + 1]
    model = load(folder, device, 64, SLOTS)
    alone = Generator(model)
    expected = [list(alone.generate(prompt, 12, sampling=sampling)) for prompt in prompts]
    server, answers = Server(model), [[] for _ in prompts]
    for number, token in server.serve(prompts, 12, sampling=sampling):
        answers[number].append(token)
    assert answers == expected
    assert (server.step.stats().captures, server.step.stats().eager) == (4, 0)
    assert server.prefiller.chunk.stats().eager == 0


def test_the_checker_finds_nothing(folder, device):
    with rt.checking():
        model = load(folder, device, 64, SLOTS)
        tokens = list(Generator(model).generate([5, 6], 4))
        assert [
            token for number, token in Server(model).serve([[5, 6], [7], [8, 9, 1]], 4) if number == 0
        ] == tokens


@needs_the_hub
def test_a_real_model_gives_transformers_tokens(cpu):
    model, reference = load(SMOL, cpu, 256), in_float32(SMOL)
    text, tokenizer = Text(model.checkpoint), transformers.AutoTokenizer.from_pretrained(SMOL)
    reference.generation_config.eos_token_id = None
    for question in ("Why is the sky blue?", "Écris un haïku sur la mer.", "def fibonacci(n):"):
        prompt = text.encode(question, chat=True)
        message = [{"role": "user", "content": question}]
        assert prompt == tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
        given = torch.tensor([prompt])
        expected = reference.generate(given, attention_mask=given >= 0, do_sample=False, max_new_tokens=32)[
            0, -32:
        ]
        for graph in (True, False):
            assert list(Generator(model, graph).generate(prompt, 32)) == expected.tolist()


@needs_the_hub
def test_the_command_streams_text_and_counts_without_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    done = run_python("-m", "examples.decode", "--device", "cpu", "--tokens", "8", path=[tmp_path])
    assert done.stdout.startswith("The sky is blue")
    assert "captures: 1, instantiates: 1, graph launches: 7" in done.stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "config.json cannot be read"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "llama", "attention_bias": True}, "attention_bias"),
        ({"model_type": "llama"}, "num_hidden_layers"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused(tmp_path, config, cause):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["caf\udce9"], "not valid"), (["--top-p", "0.5"], "need a --temperature")]
)
def test_the_command_refuses_bad_arguments(arguments, cause):
    done = run_python("-m", "examples.decode", *arguments)
    assert done.returncode == 2 and cause in done.stderr
