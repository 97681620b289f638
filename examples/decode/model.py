"""The model on a device: its weights, its sequences' state, and the launches that advance them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import infinirt_core as rt
from examples.decode.checkpoint import Array, Checkpoint
from examples.decode.sampling import GREEDY, RECORD, Sampling
from examples.decode.tuning import Tuning, tune

# In `slots`, a row that stands for no sequence.
PADDING = -1


class _Layer:
    def __init__(
        self, checkpoint: Checkpoint, number: int, device: rt.Device, tuning: Tuning, dtype: str
    ) -> None:
        def weight(name: str, *shape: int) -> Array:
            return checkpoint.weight(f"model.layers.{number}.{name}", *shape)

        def upload(matrix: Array) -> rt.TensorView:
            return device.asarray(tuning.arrange(matrix), dtype)

        hidden, inner, head_dim = checkpoint.hidden, checkpoint.inner, checkpoint.head_dim
        widths = {"q": checkpoint.heads, "k": checkpoint.kv_heads, "v": checkpoint.kv_heads}
        qkv = [weight(f"self_attn.{part}_proj", heads * head_dim, hidden) for part, heads in widths.items()]
        self.qkv = upload(np.concatenate(qkv))
        self.output = upload(weight("self_attn.o_proj", hidden, checkpoint.heads * head_dim))
        # Each gate row lies beside its up row, so that one pair of products gives one result.
        gate_and_up = [weight(f"mlp.{part}_proj", inner, hidden) for part in ("gate", "up")]
        self.gated = upload(np.stack(gate_and_up, axis=1).reshape(-1, hidden))
        self.down = upload(weight("mlp.down_proj", hidden, inner))
        self.attention_gain = device.asarray(weight("input_layernorm", hidden), "float32")
        self.mlp_gain = device.asarray(weight("post_attention_layernorm", hidden), "float32")
        head_gains = np.ones((2, head_dim), "float32")
        if checkpoint.has_head_norm:
            head_gains[:] = [weight(f"self_attn.{part}_norm", head_dim) for part in "qk"]
        self.head_gains = device.asarray(head_gains)


class Model:
    """Holds `slots` sequences of at least `capacity` tokens. Their tokens and positions live on the device.

    Weights keep the checkpoint's type. Activations, the cache and sums are float32; on tensor cores an
    activation counts with 16 significant bits or more. `tuned_for` names the backend whose kernels to use, if
    not the device's own.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: rt.Device, capacity: int, slots: int = 1, tuned_for: str = ""
    ) -> None:
        self.checkpoint, self.device, self.slots = checkpoint, device, slots
        self.capacity = capacity = -(-capacity // 32) * 32
        hidden, kv_heads, head_dim = checkpoint.hidden, checkpoint.kv_heads, checkpoint.head_dim
        embedding = checkpoint.weight("model.embed_tokens", checkpoint.vocabulary, hidden)
        dtype, gpu = embedding.dtype.name, device if device.type == "nvidia" else None
        self._tuning = tuning = tune(checkpoint, tuned_for or device.type, dtype, capacity, gpu)
        module = device.compile(tuning.source)
        self._kernels = {name: module.kernel(name) for name in tuning.kernels}

        self._embedding = self._head = device.asarray(tuning.arrange(embedding))
        if "lm_head" in checkpoint or not checkpoint.config.get("tie_word_embeddings"):
            self._head = device.asarray(tuning.arrange(checkpoint.weight("lm_head", *embedding.shape)), dtype)
        self._final_gain = device.asarray(checkpoint.weight("model.norm", hidden), "float32")
        self._layers = [
            _Layer(checkpoint, number, device, tuning, dtype) for number in range(checkpoint.layers)
        ]
        self._rotary = device.asarray(checkpoint.rotary_table(capacity))

        self._caches = [device.zeros((slots, kv_heads, 2, capacity, head_dim)) for _ in self._layers]
        self._tokens, self._positions = device.zeros((slots, capacity), "int32"), device.zeros(slots, "int32")
        self._prompt_lengths = device.zeros(slots, "int32")
        self._samplings = device.zeros((slots, RECORD.itemsize), "uint8")
        self._emitted = device.alloc_host(4 * slots * capacity)
        self.emitted: Array = np.asarray(self._emitted).view("int32").reshape(slots, capacity)
        partials = checkpoint.heads // kv_heads * tuning.splits
        self._scratch = device.zeros((slots, kv_heads, partials * (head_dim + 4) + 4))
        self.logits = device.zeros((slots, checkpoint.vocabulary))

    def start(self, stream: rt.Stream, slot: int, prompt: Sequence[int], sampling: Sampling = GREEDY) -> None:
        """Put a prompt in a slot, at position zero."""
        if not 0 < len(prompt) < self.capacity:
            raise rt.ArgumentError(
                f"a prompt takes 1 to {self.capacity - 1} tokens, and this has {len(prompt)}"
            )
        if not 0 <= min(prompt) <= max(prompt) < self.checkpoint.vocabulary:
            raise rt.ArgumentError("the prompt has a token that is not in the model's vocabulary")
        stream.copy(self._tokens[slot, : len(prompt)], np.array(prompt, "int32"))
        stream.copy(self._samplings[slot], sampling.record())
        stream.assign(self._prompt_lengths[slot], len(prompt))
        stream.fill(self._positions[slot], 0)

    def prefill(self, stream: rt.Stream, slots: rt.TensorView) -> None:
        """Queue the next tokens of one prompt, short of its last. `slots` has its slot once for each of them,
        and then any padding."""
        self._through_layers(stream, slots, is_chunk=True)
        stream.launch(self._kernels["pass_chunk"], 1, 32, slots, self._positions, len(slots))

    def step(self, stream: rt.Stream, slots: rt.TensorView) -> None:
        """Queue one position of each sequence in `slots`, and the choice of its next token."""
        if len(slots) > self.slots:
            raise rt.ArgumentError(f"a batch of {len(slots)} is more than the model's {self.slots} slots")
        x = self._through_layers(stream, slots, is_chunk=False)
        self._project(stream, "logits", self._head, self._final_gain, x, self.logits)
        choice = self._samplings, self._prompt_lengths, slots, self.logits
        state = self._positions, self._tokens, self._emitted
        stream.launch(self._kernels["advance"], len(slots), self._tuning.row_threads, *choice, *state)

    def _through_layers(self, stream: rt.Stream, slots: rt.TensorView, is_chunk: bool) -> rt.TensorView:
        kernels, tuning, checkpoint, rows = self._kernels, self._tuning, self.checkpoint, len(slots)
        heads, kv_heads, head_dim = checkpoint.heads, checkpoint.kv_heads, checkpoint.head_dim
        widths = checkpoint.hidden, (heads + 2 * kv_heads) * head_dim, heads * head_dim, checkpoint.inner
        x, qkv, attended, gated = (self.device.empty((rows, width)) for width in widths)
        state = slots, self._positions
        stream.launch(
            kernels["embed"], rows, tuning.threads, self._embedding, *state, self._tokens, x, is_chunk
        )
        for layer, cache in zip(self._layers, self._caches, strict=True):
            self._project(stream, "qkv", layer.qkv, layer.attention_gain, x, qkv)
            attention = layer.head_gains, self._rotary, *state, qkv, cache
            if tuning.splits and not is_chunk:
                grid: tuple[int, ...] = rows, kv_heads, tuning.splits
                stream.launch(
                    kernels["attend_new"], grid, tuning.threads, *attention, attended, self._scratch
                )
            else:
                stream.launch(kernels["remember"], (rows, kv_heads), 32, *attention, is_chunk)
                grid = rows, kv_heads if is_chunk else heads
                stream.launch(kernels["attend_cached"], grid, tuning.threads, *attention, attended, is_chunk)
            self._project(stream, "attended", layer.output, None, attended, x)
            self._project(stream, "gated", layer.gated, layer.mlp_gain, x, gated)
            self._project(stream, "down", layer.down, None, gated, x)
        return x

    def _project(
        self,
        stream: rt.Stream,
        name: str,
        matrix: rt.TensorView,
        gain: rt.TensorView | None,
        x: rt.TensorView,
        out: rt.TensorView,
    ) -> None:
        blocks, _, shared = self._tuning.projections[name]
        kernel = self._kernels[f"project_{name}"]
        stream.launch(kernel, blocks, self._tuning.threads, matrix, gain, x, out, len(x), shared=shared)
