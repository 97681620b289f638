"""How each backend's kernels divide the work, and the source that follows from that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import infinirt_core as rt
from examples.decode.checkpoint import Array, Checkpoint

_SOURCES = Path(__file__).with_name("kernels")
_WEIGHT_TYPES = "bfloat16", "float16", "float32"
_MOST_TILES = 6


class Geometry(NamedTuple):
    """A projection's launch. `rows` is how many of the matrix's a block takes."""

    blocks: int
    rows: int
    shared: int = 0


@dataclass(frozen=True)
class Tuning:
    """`panel` lines of a matrix are interleaved. `splits` blocks share a new token's attention, or none
    if its key and value are stored by a launch of their own. `row_threads` choose a token."""

    source: str
    projections: Mapping[str, Geometry]
    panel: int
    threads: int
    row_threads: int
    splits: int

    @property
    def kernels(self) -> list[str]:
        names = ["embed", "remember", "attend_cached", "pass_chunk", "advance"]
        names += [f"project_{name}" for name in self.projections]
        return [*names, "attend_new"] if self.splits else names

    def arrange(self, matrix: Array) -> Array:
        """A matrix in the order that the kernels read it."""
        if self.panel == 1:
            return matrix
        padded = np.pad(matrix, ((0, -len(matrix) % self.panel), (0, 0)))
        return np.ascontiguousarray(padded.reshape(-1, self.panel, matrix.shape[1]).swapaxes(1, 2))


def tune(model: Checkpoint, backend: str, dtype: str, capacity: int, gpu: rt.Device | None = None) -> Tuning:
    """Without `gpu`, NVIDIA's kernels use no instruction that the CPU lacks."""
    if backend not in ("cpu", "nvidia"):
        raise rt.UnsupportedError(f"this example has kernels for cpu and nvidia, not {backend}")
    if dtype not in _WEIGHT_TYPES:
        raise rt.UnsupportedError(f"weights of type {dtype} are not supported")
    shapes = {
        "qkv": ((model.heads + 2 * model.kv_heads) * model.head_dim, model.hidden),
        "attended": (model.hidden, model.heads * model.head_dim),
        "gated": (2 * model.inner, model.hidden),
        "down": (model.hidden, model.inner),
        "logits": (model.vocabulary, model.hidden),
    }
    macros: dict[str, object] = {
        "HIDDEN": model.hidden,
        "INNER": model.inner,
        "VOCABULARY": model.vocabulary,
        "HEADS": model.heads,
        "KV_HEADS": model.kv_heads,
        "HEAD_DIM": model.head_dim,
        "HEAD_NORM": int(model.has_head_norm),
        "EPSILON": f"float({float(model.config.get('rms_norm_eps', 1e-6))})",
        "CAPACITY": capacity,
        f"WEIGHT_{dtype.upper()}": 1,
    }
    if backend == "cpu":
        inputs_bytes = 8 * 4 * model.hidden
        projections = {name: Geometry(-(-rows // 32), 32, inputs_bytes) for name, (rows, _) in shapes.items()}
        files, panel, threads, row_threads, splits = ["cpu.cu"], 32, 32, 32, 0
        macros["REGISTERS(count)"] = ""
    else:
        multiprocessors = gpu.capabilities["kernels"].limits["multiprocessors"] if gpu else 1
        projections = {name: _geometry(rows, multiprocessors) for name, (rows, _) in shapes.items()}
        files = ["gpu_project.cu", "gpu_attend.cu"]
        panel, threads, row_threads, splits = 1, 256, 1024, 8
        macros |= {"REGISTERS(count)": "__maxnreg__(count)", "ON_GPU": int(gpu is not None), "SPLITS": splits}
    macros |= {"PANEL": panel, "THREADS": threads, "ROW_THREADS": row_threads}
    for name, geometry in projections.items():
        macros[f"{name.upper()}_BLOCK"] = geometry.rows
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    for name in ("common.cu", "sample.cu", *files):
        lines += [f'#line 1 "{name}"', (_SOURCES / name).read_text()]
    return Tuning("\n".join(lines), projections, panel, threads, row_threads, splits)


def _geometry(rows: int, multiprocessors: int) -> Geometry:
    """One block to a multiprocessor leaves room for the next kernel. A larger matrix takes many blocks."""
    tiles = -(-rows // (8 * multiprocessors))
    block_rows = 8 * (tiles if tiles <= _MOST_TILES else 2)
    return Geometry(-(-rows // block_rows), block_rows)
