"""Generate text with a Qwen3 or Llama model."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from time import perf_counter

import infinirt_core as rt
from examples.decode.checkpoint import Checkpoint, CheckpointError
from examples.decode.generate import Generator
from examples.decode.model import Model
from examples.decode.sampling import Sampling
from examples.decode.serve import SLOTS, Server
from examples.decode.text import Text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.decode", description=__doc__)
    parser.add_argument(
        "prompts", nargs="*", default=["Why is the sky blue?"], help="several are served as a batch"
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--device", help="such as cpu or nvidia:0; by default an accelerator if one works")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate (%(default)s)")
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token"
    )
    parser.add_argument(
        "--top-p", type=float, default=1.0, help="draw from the likeliest tokens of this total probability"
    )
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same text (%(default)s)")
    parser.add_argument("--no-graph", action="store_true", help="launch every kernel from Python")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end of the answer")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not options.temperature and (options.top_p != 1 or options.seed):
        parser.error("--top-p and --seed need a --temperature above 0")
    for prompt in options.prompts:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            parser.error(f"the prompt {prompt!r} is not valid {sys.getfilesystemencoding()}")
    return options


def run(options: argparse.Namespace) -> None:
    sampling = Sampling(options.temperature, options.top_p, options.seed)
    device = rt.device(options.device, require="compile")
    checkpoint = Checkpoint(options.model)
    text = Text(checkpoint)
    prompts = [text.encode(prompt, chat=not options.raw) for prompt in options.prompts]
    needed = max(map(len, prompts)) + options.tokens
    if needed > (longest := checkpoint.config.get("max_position_embeddings", 2048)):
        raise CheckpointError(f"a prompt and its answer take {needed} tokens, and the model has {longest}")
    # The capacity is compiled in, so a round one finds its kernels in the cache.
    model = Model(checkpoint, device, -(-needed // 256) * 256, 1 if len(prompts) == 1 else SLOTS)
    stop = () if options.ignore_eos else text.stop_tokens
    if len(prompts) == 1:
        generator = Generator(model, graph=not options.no_graph)
        stream_answer(generator, text.pieces(generator.generate(prompts[0], options.tokens, stop, sampling)))
        return
    server, answers = Server(model, graph=not options.no_graph), [list[int]() for _ in prompts]
    for number, token in server.serve(prompts, options.tokens, stop, sampling):
        answers[number].append(token)
    for prompt, answer in zip(options.prompts, answers, strict=True):
        print(f"> {prompt}\n{''.join(text.pieces(answer))}\n")
    if isinstance(server.step, rt.Graphed):
        print(server.step.stats(), file=sys.stderr)


def stream_answer(generator: Generator, pieces: Iterable[str]) -> None:
    times = []
    for piece in pieces:
        times.append(perf_counter())
        print(piece, end="", flush=True)
    print(flush=True)
    pace = f", {(times[-1] - times[0]) / (len(times) - 1) * 1e3:.2f} ms each" if len(times) > 1 else ""
    counts = ", ".join(f"{name}: {count}" for name, count in generator.counts.items())
    print(f"{len(times)} tokens on {generator.model.device}{pace}; {counts}", file=sys.stderr)


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except (CheckpointError, rt.Error) as error:
        sys.exit(f"decode: {error}")
