"""A profile and a search for NaNs, on whole models."""

import numpy as np
import pytest
import torch
import transformers

import infinirt_core as rt
from tests.examples.reference import load, save_random_model
from tests.examples.test_decode import MODELS, SMALL


@pytest.mark.parametrize("layers", [2, 20])
def test_the_decode_step(device, stream, tmp_path, layers):
    save_random_model(tmp_path, **SMALL | MODELS["qwen3"] | {"num_hidden_layers": layers})
    model, slots = load(tmp_path, device, 512), device.zeros(1, "int32")
    with stream.capture() as graph:
        model.step(stream, slots)
    logits = []
    for run in (graph.launch, graph.profile, graph.find_nan):
        model.start(stream, 0, [1, 2])
        outcomes = [run(stream) for _ in range(3)]
        logits.append(model.logits.numpy())
    assert np.array_equal(logits[0], logits[1]) and np.array_equal(logits[0], logits[2])
    assert not any(outcomes)
    gain = model._layers[-1].mlp_gain
    stream.assign(gain[5:6], float("nan"))
    graph.launch(stream)
    model.start(stream, 0, [1, 2])
    report = graph.find_nan(stream)
    assert any(gain._address in span for span in report.node.reads), report
    assert "already NaN in 1 of the 72 elements" in str(report)


@pytest.mark.parametrize("layers", [2, 20])
def test_a_graphed_transformer(gpu, layers):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    config = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": layers, "use_cache": False})
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    graphed, tokens = rt.graphed(model), torch.arange(16, device="cuda")[None]
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    with torch.no_grad():
        model(**given)  # A process's first attention changes a setting of PyTorch's.
        graphed(**given), graphed(**given)
        assert graphed.stats().replays == 1, graphed.stats()
        profile, clean = graphed.profile(**given), graphed.find_nan(**given)
        assert len(profile.critical_path) < len(profile.nodes) and not clean, clean
        model.model.layers[-1].mlp.up_proj.weight[3, 3] = torch.nan
        graphed(**given)
        report = graphed.find_nan(**given)
    assert report.node.label.endswith(f"layers.{layers - 1}.mlp.up_proj"), report
