import asyncio
import random

import numpy as np
import pytest
import torch
import transformers

import infinirt_core as rt
from tests.pytorch.support import reasons

st = pytest.importorskip("sentence_transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    config = transformers.BertConfig(
        vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4,
        max_position_embeddings=40, num_labels=1, initializer_range=0.3,
    )  # fmt: skip
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def requests(count, longest=12):
    choose = random.Random(0)
    text = lambda: " ".join(choose.choices(WORDS[5:], k=choose.randint(1, longest)))
    return [[text() for _ in range(choose.choice([1, 3, 4]))] for _ in range(count)]


def test_encode_is_replayed_from_asyncio_and_its_threads(place, folder):
    model, texts = st.SentenceTransformer(folder, device=place), requests(30)
    fast = rt.graphed(model)

    async def serve():
        return await asyncio.gather(*(asyncio.to_thread(fast.encode, each) for each in texts))

    for _ in range(2):
        before, found = fast.stats(), asyncio.run(serve())
        np.testing.assert_allclose(np.concatenate(found), model.encode(sum(texts, [])), atol=1e-5)  # noqa: RUF017
    assert fast.stats().replays - before.replays >= 25 and fast.stats().graphs <= 4, reasons(fast)


def test_the_programs_buckets_are_prepared_and_end_at_the_models_longest_text(place, folder):
    model = st.SentenceTransformer(folder, device=place)
    fast = rt.graphed(model, buckets={"B": [4], "T": [8, 64]})
    fast.prepare(["a b"])
    fast.freeze()
    before = fast.stats()
    for texts in requests(6, 60):
        found, expected = (each.encode(texts, output_value="token_embeddings") for each in (fast, model))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (fast.stats().replays, fast.stats().eager) == (6, before.eager), reasons(fast)


def test_a_model_that_sees_padding_gets_none(place, folder):
    class Unmasked(torch.nn.Module):
        def forward(self, features):
            return {**features, "sentence_embedding": features["token_embeddings"][:, -1]}

    model = st.SentenceTransformer(folder, device=place).append(Unmasked())
    fast = rt.graphed(model)
    for _ in range(4):
        assert (fast.encode("a b c") == model.encode("a b c")).all()
    assert fast.stats().replays >= 2
    with pytest.raises(rt.ArgumentError, match="padding changes"):
        fast.prepare(["a"])


def test_a_cross_encoder(place, folder):
    model = st.CrossEncoder(folder, device=place)
    fast = rt.graphed(model, buckets=[4])
    for texts in requests(10, 5):
        pairs = [("a b", each) for each in texts]
        np.testing.assert_allclose(fast.predict(pairs), model.predict(pairs), atol=1e-5)
    assert fast.stats().replays >= 4, reasons(fast)


def test_gradients_still_flow(place, folder):
    fast = rt.graphed(st.SentenceTransformer(folder, device=place))
    with torch.enable_grad():
        fast(fast.preprocess(["a b"]).to(place))["sentence_embedding"][0, 0].backward()
    assert next(fast.parameters()).grad.any()
