"""The decode example on the CPU, against llama.cpp on the same weights and cores.

It uses the llama-bench and llama-completion that are on the path. conda-forge's use no vectors beyond SSE3, so a
build for this processor is the stronger peer.
"""

import json
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from statistics import median
from time import perf_counter

import gguf
import numpy as np

import infinirt_core as rt
from examples.decode.checkpoint import Checkpoint, read_json
from examples.decode.generate import Generator
from examples.decode.model import Model
from examples.decode.text import Text
from tests.benchmarks.harness import Result

MODEL, PROMPT_TOKENS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 256
THREADS = ["--threads", str(len(os.sched_getaffinity(0)))]


def write_gguf(checkpoint, path, dtype):
    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(checkpoint.layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(checkpoint.hidden)
    writer.add_feed_forward_length(checkpoint.inner)
    writer.add_head_count(checkpoint.heads)
    writer.add_head_count_kv(checkpoint.kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = read_json(checkpoint.folder / "tokenizer.json")["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, checkpoint.layers)
    for name, file in checkpoint._files.items():
        weight, renamed = file.get_tensor(name), names.get_name(name, try_suffixes=[".weight"])
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            halves = weight.reshape(-1, 2, checkpoint.head_dim // 2, checkpoint.hidden)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 2 and dtype == "bfloat16":
            writer.add_tensor(renamed, weight.view("uint8"), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(renamed, weight.astype(dtype if weight.ndim == 2 else "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command):
    return subprocess.run(
        [*command, *THREADS], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    ).stdout


def check_same_text(generator, path):
    text, prompt = Text(generator.model.checkpoint), "The three primary colours are"
    ours = "".join(text.pieces(generator.generate(text.encode(prompt, chat=False), 8)))
    theirs = output_of("llama-completion", "-m", path, "-p", prompt, "-n", "8", "--temp", "0", "-no-cnv")
    assert theirs.strip() == (prompt + ours).strip(), (ours, theirs)


def run():
    if not shutil.which("llama-bench"):
        print("cpu-decode is left out: llama-bench is not on the path")
        return
    checkpoint = Checkpoint(MODEL)
    generator = Generator(Model(checkpoint, rt.device("cpu"), PROMPT_TOKENS + 1))
    prompt = np.random.default_rng(0).integers(0, checkpoint.vocabulary, PROMPT_TOKENS).tolist()
    ours = {"prefill": (prompt, 1, PROMPT_TOKENS), "decode": (prompt[:1], TOKENS, TOKENS)}
    times = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        # llama.cpp counts at the best of these types, with and without flash attention.
        paths = [f"{folder}/{dtype}" for dtype in ("bfloat16", "float16")]
        for path in paths:
            write_gguf(checkpoint, path, os.path.basename(path))
            check_same_text(generator, path)
        for given, count, _ in ours.values():
            list(generator.generate(given, count))
        for _ in range(5):
            for task, (given, count, tokens) in ours.items():
                start = perf_counter()
                list(generator.generate(given, count))
                times[task]["ours"].append((perf_counter() - start) / tokens * 1e6)
            options = f"-p {PROMPT_TOKENS} -n {TOKENS} -fa 0,1 -r 1 -o json".split()
            for row in json.loads(output_of("llama-bench", "-m", ",".join(paths), *options)):
                setting = row["model_filename"], row["flash_attn"]
                times["decode" if row["n_gen"] else "prefill"][setting].append(1e6 / row["avg_ts"])
    for task, found in times.items():
        mine = median(found.pop("ours"))
        yield Result(f"{task} on the CPU, a token", mine, {"llama.cpp": min(map(median, found.values()))})


WORKLOADS = {"smollm2": run}
