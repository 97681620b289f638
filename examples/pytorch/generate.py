"""Generates text with an unmodified transformers model, whose steps are replayed from graphs.

    python -m examples.pytorch.generate "Why is the sky blue?"

It needs infinirt-transformers. On the CPU every call runs eagerly.
"""

import argparse
from typing import Any

import torch
import transformers

import infinirt_core as rt


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Generate text with a graphed transformers model.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model: Any = rt.graphed(transformers.AutoModelForCausalLM.from_pretrained(options.model).to(device))

    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs, max_new_tokens=options.tokens, streamer=streamer)
    print(model.stats())


if __name__ == "__main__":
    main()
