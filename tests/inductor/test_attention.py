"""Attention, and the update of a static cache that is fused with it."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.inductor.support import check
from tests.inductor.test_linear import rms_norm


def mask_of(kind, batch, heads, tokens, length, place):
    """Some hide whole tiles, and in `bool` the last query sees nothing."""
    seen = (torch.rand(batch, 1, tokens, length) < 0.7) & (torch.arange(length) // 32 != 1)
    seen[-1, :, -1] = False
    lowest = torch.zeros(length).masked_fill(torch.arange(length) > length // 2, -60000.0)
    masks = {
        "bool": seen,
        "bias": torch.randn(tokens, length, heads).permute(2, 0, 1),
        "lowest": lowest[None],
    }
    return masks[kind].to(place) if kind in masks else None


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "tokens", "length", "width", "kind", "dtype"),
    [
        (1, 1, 1, 1, 1, 8, "none", torch.bfloat16),
        (2, 6, 2, 3, 333, 72, "bool", torch.bfloat16),
        (1, 2, 1, 1, 1700, 256, "lowest", torch.float16),
        (2, 3, 3, 13, 29, 32, "bias", torch.float16),
        (1, 4, 2, 70, 70, 64, "causal", torch.bfloat16),
    ],
)
def test_odd_sizes_and_masks(compiler, noise, batch, heads, key_heads, tokens, length, width, kind, dtype):
    def function(query, key, value, mask):
        query, options = query.transpose(1, 2), {"is_causal": kind == "causal", "enable_gqa": True}
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return attend(query, key, value[..., 1:], mask, scale=0.11, **options)

    mask = mask_of(kind, batch, heads, tokens, length, compiler.place)
    key, value = (noise(batch, key_heads, length, each, dtype=dtype) for each in (width, width + 1))
    mask = mask.to(dtype) if kind in ("bias", "lowest") else mask
    check(compiler, function, noise(batch, tokens, heads, width, dtype=dtype), key, value, mask)
    assert compiler.names == ["attention"]


def rotated(x, cos, sin):
    half = cos.shape[-1] // 2
    turned = torch.cat([-x[..., half : 2 * half], x[..., :half]], -1)
    return torch.cat([x[..., : 2 * half] * cos + turned * sin, x[..., 2 * half :]], -1)


def cached_step(query, key, value, gain, cos, sin, keys, values, positions):
    query, key = (rotated(rms_norm(each, gain), cos, sin) for each in (query, key))
    keys[:, :, positions], values[:, :, positions] = key, value
    group, length = query.shape[1] // keys.shape[1], keys.shape[2]
    repeated = [each[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (keys, values)]
    return attend(query, *repeated, torch.arange(length, device=query.device) <= positions[:, None] % length)


def step_inputs(noise, group, width, length, positions):
    new = [noise(2, heads, len(positions), width) for heads in (2 * group, 2, 2)]
    angles = noise(len(positions), width // 2)
    caches = noise(2, 2, length, width), noise(2, 2, length, width)
    return (
        *new,
        noise(width),
        angles.cos(),
        angles.sin(),
        *caches,
        torch.tensor(positions, device=angles.device),
    )


@pytest.mark.parametrize(
    ("group", "width", "length", "positions"), [(2, 128, 150, [-1]), (5, 96, 700, [15, 16, 640])]
)
def test_a_step_over_a_static_cache_is_one_launch(compiler, noise, group, width, length, positions):
    check(compiler, cached_step, *step_inputs(noise, group, width, length, positions))
    (kernel,) = compiler.kernels
    assert (kernel.macros["QUERIES"], kernel.macros["NEW"]) == (group * len(positions), len(positions))
    assert compiler.left.keys().isdisjoint(["index_put", "copy_", "clone", "cat", "mean"])


@pytest.mark.parametrize("is_read_before", [False, True])
def test_a_cache_that_others_read_is_updated_by_inductor(compiler, noise, is_read_before):
    def step(*given):
        before = given[6] * 2
        return cached_step(*given), before if is_read_before else given[6] * 2

    check(compiler, step, *step_inputs(noise, 2, 32, 40, [7]))
    assert [each.macros["NEW"] for each in compiler.kernels] == [0] and "clone" not in compiler.left


def test_counters_that_nothing_else_reads_are_advanced_together(compiler):
    def count(*counters):
        total = counters[0] * counters[1]
        for counter, step in zip(counters, (1, 1, 1, 1, 2), strict=True):
            counter.add_(step)
        return total.bfloat16()

    check(compiler, count, *[torch.tensor(each, device=compiler.place) for each in range(3, 8)])
    assert (compiler.left["_foreach_add_"], compiler.left["copy_"]) == (1, 3)


def test_other_attention_is_left(compiler, noise):
    def function(query, key, value):
        return (
            attend(query, key, value),
            attend(query[0], key[0], key[0]),
            attend(query.float(), key.float(), key.float()),
        )

    check(compiler, function, noise(1, 2, 3, 16), noise(1, 2, 9, 16), noise(1, 2, 9, 24))
    assert not compiler.names
