"""Reads a Qwen3 or Llama checkpoint, from a folder or from the Hugging Face hub."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)
import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

Array: TypeAlias = npt.NDArray[Any]

_FILES = ["*.json", "model*.safetensors", "chat_template.jinja"]


class CheckpointError(Exception):
    """The model cannot be found, read or run."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error


def locate(name: str) -> Path:
    """The folder itself, or where the hub's files of that name are downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name.strip(), allow_patterns=_FILES))
    except Exception as error:  # The hub's client has no common base for its failures.
        raise CheckpointError(f"{name!r} is not a folder, and the hub did not give it: {error}") from error


class Checkpoint:
    """A model's sizes, and its weights on demand."""

    def __init__(self, name: str) -> None:
        self.folder = locate(name)
        self.config = config = read_json(self.folder / "config.json")
        _check_supported(config)
        try:
            self.layers: int = config["num_hidden_layers"]
            self.hidden: int = config["hidden_size"]
            self.inner: int = config["intermediate_size"]
            self.vocabulary: int = config["vocab_size"]
            self.heads: int = config["num_attention_heads"]
        except KeyError as error:
            raise CheckpointError(f"config.json has no {error}") from None
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.head_dim: int = config.get("head_dim") or self.hidden // self.heads
        self.has_head_norm = config["model_type"] == "qwen3"
        if any(size % 8 for size in (self.hidden, self.inner, self.head_dim)):
            raise CheckpointError("the hidden, intermediate and head sizes must be multiples of 8")
        try:
            files: list[Any] = [
                safe_open(path, "numpy") for path in sorted(self.folder.glob("model*.safetensors"))
            ]
        except SafetensorError as error:
            raise CheckpointError(f"a weights file in {self.folder} is damaged: {error}") from error
        self._files: dict[str, Any] = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return f"{name}.weight" in self._files

    def weight(self, name: str, *shape: int) -> Array:
        if name not in self:
            raise CheckpointError(f"no model*.safetensors file in {self.folder} has {name}.weight")
        array: Array = self._files[f"{name}.weight"].get_tensor(f"{name}.weight")
        if array.shape != shape:
            raise CheckpointError(f"{name}.weight has shape {array.shape}, and config.json implies {shape}")
        return array

    def rotary_table(self, positions: int) -> Array:
        """For each position, the cosines and then the sines of its angles."""
        rope = {**(self.config.get("rope_scaling") or {}), **(self.config.get("rope_parameters") or {})}
        base = np.float32(rope.get("rope_theta", self.config.get("rope_theta", 10000.0)))
        frequencies = 1 / base ** (np.arange(0, self.head_dim, 2, dtype="float32") / self.head_dim)
        angles = np.outer(np.arange(positions, dtype="float32"), _scaled(frequencies, rope))
        return np.hstack([np.cos(angles), np.sin(angles)]).astype("float32")


def _scaled(frequencies: Array, rope: Mapping[str, Any]) -> Array:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / np.float32(rope["factor"])
    if kind != "llama3":
        raise CheckpointError(f"rotary scaling of type {kind!r} is not supported")
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.clip(
        (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
    )
    return np.asarray(frequencies * (kept + (1 - kept) / rope["factor"]))


def _check_supported(config: Mapping[str, Any]) -> None:
    if config.get("model_type") not in ("llama", "qwen3"):
        raise CheckpointError(f"only Llama and Qwen3 models are supported, not {config.get('model_type')!r}")
    for option in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"):
        if config.get(option):
            raise CheckpointError(f"models with {option} are not supported")
    if config.get("hidden_act", "silu") != "silu":
        raise CheckpointError(f"the activation {config['hidden_act']!r} is not supported")
