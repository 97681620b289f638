"""The model on a device: its weights, its sequences' state, and the launches of one step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import infinirt_core as rt
from examples.decode.checkpoint import Array, Checkpoint
from infinirt_core import In, InOut, Out

_SOURCES = Path(__file__).with_name("kernels")
_PARAMS: dict[str, tuple[rt.Access, ...]] = {
    "embed": (In, In, In, In, In, Out, Out, Out),
    "project_qkv": (In, In, In, Out),
    "attend": (In, In, In, In, In, InOut, InOut, Out),
    "project_attended": (In, In, InOut),
    "project_gated": (In, In, In, Out),
    "project_down": (In, In, InOut),
    "project_logits": (In, In, In, Out),
    "advance": (In, In, In, In, InOut, InOut, Out),
}


@dataclass(frozen=True)
class _Tuning:
    """How a backend's kernels divide the work. `wide_threads` is for the kernels of one block a row."""

    threads: int
    wide_threads: int
    pairs_per_block: int
    splits: int
    stages_inputs: bool


_TUNINGS = {"cpu": _Tuning(32, 32, 16, 1, False), "nvidia": _Tuning(256, 1024, 8, 8, True)}


class _Layer:
    def __init__(self, model: Model, checkpoint: Checkpoint, number: int) -> None:
        def weight(name: str, *shape: int) -> Array:
            return checkpoint.weight(f"model.layers.{number}.{name}", *shape)

        upload = model.device.asarray
        hidden, inner, head_dim = checkpoint.hidden, checkpoint.inner, checkpoint.head_dim
        widths = {"q": checkpoint.heads, "k": checkpoint.kv_heads, "v": checkpoint.kv_heads}
        qkv = [weight(f"self_attn.{part}_proj", heads * head_dim, hidden) for part, heads in widths.items()]
        self.qkv = upload(np.concatenate(qkv), model.dtype)
        self.output = upload(weight("self_attn.o_proj", hidden, checkpoint.heads * head_dim), model.dtype)
        # Each gate row lies beside its up row, so that one pair of products gives one result.
        gate_and_up = [weight(f"mlp.{part}_proj", inner, hidden) for part in ("gate", "up")]
        self.gated = upload(np.stack(gate_and_up, axis=1).reshape(-1, hidden), model.dtype)
        self.down = upload(weight("mlp.down_proj", hidden, inner), model.dtype)
        self.attention_gain = upload(weight("input_layernorm", hidden), "float32")
        self.mlp_gain = upload(weight("post_attention_layernorm", hidden), "float32")
        head_gains = np.ones((2, head_dim), "float32")
        if checkpoint.has_head_norm:
            head_gains[:] = [weight(f"self_attn.{part}_norm", head_dim) for part in "qk"]
        self.head_gains = upload(head_gains)
        self.cache = model.device.zeros((model.slots, checkpoint.kv_heads, 2, model.capacity, head_dim))


class Model:
    """Holds `slots` sequences of up to `capacity` tokens. Their tokens and positions live on the device.

    Weights keep the checkpoint's type, and all arithmetic is in float32. `tuned_for` names the backend whose
    kernels to use, if not the device's own.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: rt.Device, capacity: int, slots: int = 1, tuned_for: str = ""
    ) -> None:
        self._tuned_for = tuned_for or device.type
        if self._tuned_for not in _TUNINGS:
            raise rt.UnsupportedError(f"this example has kernels for {' and '.join(_TUNINGS)}, not {device}")
        self.checkpoint, self.device, self.capacity, self.slots = checkpoint, device, capacity, slots
        self._tuning = _TUNINGS[self._tuned_for]
        hidden, heads, head_dim = checkpoint.hidden, checkpoint.heads, checkpoint.head_dim
        self._embedding = device.asarray(
            checkpoint.weight("model.embed_tokens", checkpoint.vocabulary, hidden)
        )
        self.dtype = self._embedding.dtype
        self._kernels = self._compile()
        self._head = self._embedding
        if "lm_head" in checkpoint or not checkpoint.config.get("tie_word_embeddings"):
            self._head = device.asarray(checkpoint.weight("lm_head", *self._embedding.shape), self.dtype)
        self._final_gain = device.asarray(checkpoint.weight("model.norm", hidden), "float32")
        self._layers = [_Layer(self, checkpoint, number) for number in range(checkpoint.layers)]
        self._rotary = device.asarray(checkpoint.rotary_table(capacity))

        self._tokens, self._positions = device.zeros((slots, capacity), "int32"), device.zeros(slots, "int32")
        self._prompt_lengths = device.zeros(slots, "int32")
        self._emitted = device.alloc_host(4 * slots * capacity)
        self.emitted: Array = np.asarray(self._emitted).view("int32").reshape(slots, capacity)
        self._x, self._angles = device.empty((slots, hidden)), device.empty((slots, head_dim))
        self._row_positions = device.empty(slots, "int32")
        self._qkv = device.empty((slots, (heads + 2 * checkpoint.kv_heads) * head_dim))
        self._scratch = device.zeros((slots, heads, self._tuning.splits * (head_dim + 2) + 1))
        self._attended = device.empty((slots, heads * head_dim))
        self._gated = device.empty((slots, checkpoint.inner))
        self.logits = device.zeros((slots, checkpoint.vocabulary))

    def start(self, stream: rt.Stream, slot: int, prompt: Sequence[int]) -> None:
        """Put a prompt in a slot, at position zero."""
        if not 0 < len(prompt) < self.capacity or not all(
            0 <= t < self.checkpoint.vocabulary for t in prompt
        ):
            raise rt.ArgumentError(
                f"a prompt takes 1 to {self.capacity - 1} tokens of the model's vocabulary"
            )
        stream.copy(self._tokens[slot, : len(prompt)], np.array(prompt, "int32"))
        stream.copy(self._prompt_lengths[slot], np.array(len(prompt), "int32"))
        stream.fill(self._positions[slot], 0)

    def step(self, stream: rt.Stream, slots: rt.TensorView, choose: bool = True) -> None:
        """Queue one position of the sequences in `slots`. Without `choose`, it skips the logits."""
        tuning, kernels, x, batch = self._tuning, self._kernels, self._x, len(slots)

        def project(name: str, matrix: rt.TensorView, *args: rt.TensorView) -> None:
            rows, columns = matrix.shape
            grid = batch, -(-rows // (2 * tuning.pairs_per_block))
            shared = 4 * columns * tuning.stages_inputs
            stream.launch(kernels[name], grid, tuning.threads, matrix, *args, shared=shared)

        state = slots, self._tokens, self._positions
        inputs = x, self._angles, self._row_positions
        stream.launch(
            kernels["embed"], batch, tuning.wide_threads, self._embedding, self._rotary, *state, *inputs
        )
        for layer in self._layers:
            project("project_qkv", layer.qkv, layer.attention_gain, x, self._qkv)
            stream.launch(
                kernels["attend"], (batch, self.checkpoint.heads, tuning.splits), tuning.threads,
                layer.head_gains, slots, self._row_positions, self._angles, self._qkv,
                layer.cache, self._scratch, self._attended,
            )  # fmt: skip
            project("project_attended", layer.output, self._attended, x)
            project("project_gated", layer.gated, layer.mlp_gain, x, self._gated)
            project("project_down", layer.down, self._gated, x)
        if choose:
            project("project_logits", self._head, self._final_gain, x, self.logits)
        choice = self.logits, self._prompt_lengths, self._row_positions
        stream.launch(kernels["advance"], batch, tuning.wide_threads, *choice, *state, self._emitted)

    def _compile(self) -> dict[str, rt.Kernel]:
        module = self.device.compile(self.source(self.checkpoint, self._tuned_for, self.dtype, self.capacity))
        return {name: module.kernel(name, *params) for name, params in _PARAMS.items()}

    @staticmethod
    def source(checkpoint: Checkpoint, backend: str, dtype: str, capacity: int) -> str:
        if dtype not in ("bfloat16", "float16", "float32"):
            raise rt.UnsupportedError(f"weights of type {dtype} are not supported")
        tuning = _TUNINGS[backend]
        sizes = {
            "HIDDEN": checkpoint.hidden,
            "INNER": checkpoint.inner,
            "VOCABULARY": checkpoint.vocabulary,
            "HEADS": checkpoint.heads,
            "KV_HEADS": checkpoint.kv_heads,
            "HEAD_DIM": checkpoint.head_dim,
            "HEAD_NORM": checkpoint.has_head_norm,
            "CAPACITY": capacity,
            "THREADS": tuning.threads,
            "PAIRS_PER_BLOCK": tuning.pairs_per_block,
            "SPLITS": tuning.splits,
            "PREFETCHED": 640,
            f"WEIGHT_{dtype.upper()}": 1,
        }
        lines = [f"#define {name} {int(size)}" for name, size in sizes.items()]
        lines.append(f"#define EPSILON float({float(checkpoint.config.get('rms_norm_eps', 1e-6))})")
        for name in ("common.cu", f"{backend}.cu"):
            lines += [f'#line 1 "{name}"', (_SOURCES / name).read_text()]
        return "\n".join(lines)
