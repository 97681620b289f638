"""Triton kernels of the usual kinds, and arguments for them."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.jit
def softmax(x, out, stride, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, is_real = tl.program_id(0) * stride + columns, columns < width
    row = tl.load(x + at, is_real, -float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), is_real)


@triton.jit
def dropout(x, out, count, rate, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.where(tl.rand(seed, at) > rate, tl.load(x + at, at < count) / (1 - rate), 0.0)
    tl.store(out + at, kept, at < count)


@triton.jit
def layer_norm(x, gain, bias, out, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, is_real = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, is_real, 0.0).to(tl.float32)
    centred = tl.where(is_real, row - tl.sum(row, 0) / width, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred, 0) / width + epsilon)
    tl.store(out + at, scaled * tl.load(gain + columns, is_real) + tl.load(bias + columns, is_real), is_real)


@triton.jit
def matmul(a, b, out, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        right = tl.load(b + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


@triton.jit
def attention(queries, keys, values, out, length, scale, HEAD: tl.constexpr, TILE: tl.constexpr):
    """Causal, with a running maximum."""
    head, tile = tl.program_id(1) * length * HEAD + tl.arange(0, HEAD)[None, :], tl.arange(0, TILE)
    rows = tl.program_id(0) * TILE + tile
    query = tl.load(queries + head + rows[:, None] * HEAD)
    highest, weight = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, HEAD), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        at = head + (start + tile)[:, None] * HEAD
        scores = tl.dot(query, tl.trans(tl.load(keys + at))) * scale
        scores = tl.where(rows[:, None] >= start + tile[None, :], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        powers, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = tl.dot(powers.to(tl.float16), tl.load(values + at), total * decay[:, None])
        highest, weight = higher, weight * decay + tl.sum(powers, 1)
    tl.store(out + head + rows[:, None] * HEAD, total / weight[:, None])


def _inputs(place, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(place, dtype) for shape in shapes]


def problem(name, place, scale=1):
    """The function, its grid, its arguments, its constants, and its result among the arguments."""
    count, rows = 25_000 * scale + 3, 24 * scale
    if name == "add":
        x, y, out = _inputs(place, torch.float32, count, count, count)
        return add, (triton.cdiv(count, 1024),), (x, y, out, count), {"BLOCK": 1024}, out
    if name == "dropout":
        x, out = _inputs(place, torch.float32, count, count)
        return dropout, (triton.cdiv(count, 1024),), (x, out, count, 0.5, 123), {"BLOCK": 1024}, out
    if name == "softmax":
        x, out = _inputs(place, torch.float32, (rows, 781), (rows, 781))
        return softmax, (rows,), (x, out, 781, 781), {"BLOCK": 1024}, out
    if name == "layer_norm":
        x, gain, bias, out = _inputs(place, torch.float16, (rows, 1008), 1008, 1008, (rows, 1008))
        return layer_norm, (rows,), (x, gain, bias, out, 1008, 1e-5), {"BLOCK": 1024}, out
    if name == "matmul":
        m, n, k = 16 * scale + 80, 16 * scale + 48, 16 * scale + 64
        a, b, out = _inputs(place, torch.float16, (m, k), (k, n), (m, n))
        grid = triton.cdiv(m, 64), triton.cdiv(n, 64)
        return matmul, grid, (a, b, out, m, n, k), {"TILE": 64, "DEPTH": 32}, out
    heads, length = 1 + scale // 8, 128 * (1 + scale // 8)
    q, k, v, out = _inputs(place, torch.float16, *[(heads, length, 64)] * 4)
    return attention, (length // 64, heads), (q, k, v, out, length, 0.125), {"HEAD": 64, "TILE": 64}, out


NAMES = "add", "dropout", "softmax", "layer_norm", "matmul", "attention"
