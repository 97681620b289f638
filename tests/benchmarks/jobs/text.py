"""Embedding, reranking and scoring. Buckets pad a request, for which libraries may choose other kernels."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import torch

from tests.benchmarks.jobs.checkpoints import SMOLLM2, TINY, TINY_DECODER, pretrained, sentence, tokenizer
from tests.benchmarks.jobs.job import job

MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}


def sentences(requests):
    return job(requests, "sentence_transformers transformers.models.bert.modeling_bert", 1e-4, by_hand=False)


def minilm(env, load, kind=""):
    with TemporaryDirectory() as folder:
        pretrained(
            env, kind, "bert", **env.size(MINILM, TINY), num_labels=1, initializer_range=0.05
        ).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        return load(folder, device=env.place)


def embedder(env):
    from sentence_transformers import SentenceTransformer

    return env.graphed(minilm(env, SentenceTransformer))


def texts(env):
    return [sentence(env) for _ in range(env.rng.choice([1, 1, 2, 4, 8]))]


@sentences(160)
def embed(env):
    return embedder(env).encode, lambda: (texts(env),)


@sentences(16)
def embed_from_threads(env):
    """A request is a burst of eight, for four threads."""
    model, threads = embedder(env), ThreadPoolExecutor(4)
    return lambda *burst: list(threads.map(model.encode, burst)), lambda: [texts(env) for _ in range(8)]


@sentences(16)
def embed_from_asyncio(env):
    model, loop = embedder(env), asyncio.new_event_loop()

    async def serve(burst):
        return await asyncio.gather(*(asyncio.to_thread(model.encode, each) for each in burst))

    return lambda *burst: loop.run_until_complete(serve(burst)), lambda: [texts(env) for _ in range(8)]


@sentences(100)
def rerank(env):
    from sentence_transformers import CrossEncoder

    model = env.graphed(minilm(env, CrossEncoder, "ForSequenceClassification"))

    def request():
        query = sentence(env, 4, 12)
        return ([(query, sentence(env, 20, 80)) for _ in range(8)],)

    return model.predict, request


@job(24, "transformers.models.llama.modeling_llama")
def score(env):
    """The log-likelihood of windows of 128 tokens under SmolLM2-135M."""
    model = env.graphed(pretrained(env, "ForCausalLM", "llama", **env.size(SMOLLM2, TINY_DECODER)).bfloat16())

    def serve(ids):
        logits = model(ids, use_cache=False).logits[0, :-1].float()
        return torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none").cpu()

    return serve, lambda: (env.randint(1000, 1, env.size(128, 16)),)
