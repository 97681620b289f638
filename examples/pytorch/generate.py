"""Generates text with an unmodified transformers model, whose decoding step is replayed from a graph.

    python -m examples.pytorch.generate "Why is the sky blue?"

On a GPU it prints the time a token with and without the graph. On the CPU every call is a plain one.
"""

import argparse
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
import transformers

import infinirt_core as rt


def generate(model: Any, step: Callable[..., Any], prompt: Any, count: int) -> tuple[list[int], float]:
    """The greedy continuation, and the median seconds that `step` took for a token."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    tokens, seconds = [token.item()], [0.0]
    while len(tokens) < count and tokens[-1] != model.config.eos_token_id:
        start = perf_counter()
        token = step(token, past_key_values=cache).logits.argmax(-1)
        tokens.append(token.item())
        seconds.append(perf_counter() - start)
    return tokens, sorted(seconds)[len(seconds) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with a graphed transformers model.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    place = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model.to(place)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    graphed = rt.graphed(model)
    with torch.inference_mode():
        tokens, seconds = generate(model, graphed, prompt.to(place), options.tokens)
        print(tokenizer.decode(tokens, skip_special_tokens=True))
        print(graphed.stats())
        if place == "cuda":
            expected, plain_seconds = generate(model, model, prompt.to(place), options.tokens)
            assert tokens == expected
            print(f"{seconds * 1e3:.2f} ms a token, against {plain_seconds * 1e3:.2f} without the graph")


if __name__ == "__main__":
    main()
