"""Linear layers, and what is fused before and after them."""

import pytest
import torch
from torch.nn import functional

from tests.inductor.support import check

BF16, FP16 = torch.bfloat16, torch.float16


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype", "tiling"),
    [
        (1, 40, 9, BF16, 0),
        (3, 3336, 40, FP16, 0),  # It takes two sweeps.
        (5, 520, 1003, BF16, 0),  # It streams its weights, in several passes.
        (17, 1800, 136, BF16, 1),
        (70, 264, 200, FP16, 2),
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_odd_sizes(compiler, noise, rows, depth, width, dtype, tiling, is_transposed):
    compiler.tiling, width = tiling, width // 8 * 8 if is_transposed else width
    weight = noise(depth, width, dtype=dtype) if is_transposed else noise(width, depth, dtype=dtype).T
    check(compiler, torch.addmm, noise(width, dtype=dtype), noise(rows, depth, dtype=dtype), weight)
    assert compiler.names == ["linear"]


def test_a_gated_block_is_two_launches(compiler, noise):
    def block(x, gain, gate, up, down):
        normal = rms_norm(x, gain)
        return x + (functional.silu(normal @ gate.T) * (normal @ up.T)) @ down.T

    weights = noise(200, 136, scale=0.1), noise(200, 136, scale=0.1), noise(136, 200, scale=0.1)
    check(compiler, block, noise(2, 3, 136), noise(136), *weights)
    assert compiler.names == ["linear"] * 2 and set(compiler.left) <= {"reshape"}


def test_gating_by_the_halves_of_one_weight(compiler, noise):
    def block(x, weight, bias):
        gate, up = functional.linear(x, weight, bias).chunk(2, -1)
        return functional.gelu(gate, approximate="tanh") * up

    check(compiler, block, noise(9, 64), noise(96, 64, scale=0.1), noise(96))
    assert [each.macros["MATRICES"] for each in compiler.kernels] == [2] and set(compiler.left) <= {"reshape"}


def test_layers_that_share_a_norm_are_one_launch_and_keep_it_for_others(compiler, noise):
    def layers(x, gain, shift, first, second, bias):
        normal = functional.layer_norm(x, [72], gain, shift)
        return functional.linear(normal, first, bias).relu(), functional.linear(normal, second) * 0.5, normal

    check(compiler, layers, noise(19, 72) + 3, noise(72), noise(72), noise(24, 72), noise(50, 72), noise(24))
    assert compiler.names == ["linear"] and "var_mean" not in compiler.left


def test_strided_and_misaligned_tensors(compiler, noise):
    def layer(x, weight, residual):
        return x[:, 1::2] @ weight[8:, 16:80].T + residual.T

    check(compiler, layer, noise(128, 5).T, noise(48 * 88 + 1)[1:].view(48, 88), noise(40, 5))
    assert compiler.names == ["linear"]


def test_a_result_that_feeds_its_own_launch_waits_for_another(compiler, noise):
    def adapted(x, gain, weight, down, up):
        normal = rms_norm(x, gain)
        return normal + normal @ weight.T + normal @ down.T @ up.T

    check(
        compiler,
        adapted,
        noise(4, 64),
        noise(64),
        noise(64, 64, scale=0.1),
        noise(8, 64, scale=0.1),
        noise(64, 8),
    )
    assert compiler.names == ["linear"] * 2


@pytest.mark.parametrize(
    "ending",
    [
        lambda y: y.view(4, 4, 4).transpose(0, 1).reshape(4, 16) * y,
        lambda y: y[:, 3:11] * y[:, :8],
        lambda y: torch.add(y, y.flip(0), alpha=3),
        lambda y: (y.softmax(-1), y > 0),
    ],
)
def test_an_ending_that_does_not_match_is_left(compiler, noise, ending):
    check(compiler, lambda x, weight: ending(x @ weight.T), noise(4, 32), noise(16, 32, scale=0.2))
    assert compiler.names == ["linear"] and set(compiler.left) - {"reshape"}


def test_a_comparison_with_a_number_that_is_rounded_is_left(compiler, noise):
    layer = lambda x, weight, gate: torch.where(gate > 0.1, x @ weight.T, 0)
    compiler(layer)(noise(4, 32), noise(16, 32), noise(16))
    assert compiler.left["gt"] == 1


def test_a_norm_of_another_axis_or_width_is_left(compiler, noise):
    def layers(x, gain, weight):
        by_head = rms_norm(x.view(4, 2, 16), gain[:16]).view(4, 32)
        return by_head @ weight.T, (x - x.mean(0)) @ weight.T

    check(compiler, layers, noise(4, 32), noise(32), noise(16, 32))
    assert compiler.names == ["linear"] * 2


@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "scale"),
    [(4, 20, BF16, None), (300, 16, BF16, None), (4, 16, torch.float32, None), (4, 16, BF16, 2)],
    ids=["odd depth", "many rows", "float32", "computed weight"],
)
def test_other_products_are_left(compiler, noise, rows, depth, dtype, scale):
    layer = lambda x, weight: x @ (weight if scale is None else weight * scale).T
    check(compiler, layer, noise(rows, depth, dtype=dtype), noise(16, depth, dtype=dtype))
    assert not compiler.names


def test_weights_that_change_in_place_are_seen(compiler, noise):
    layer, x = torch.nn.Linear(64, 32, bias=False).to(compiler.place, BF16), noise(2, 64)
    compiled = compiler(layer)
    first = compiled(x)
    for turn in range(1, 14):
        layer.weight.mul_(2)
        assert compiled(x).equal(first * 2**turn)
    assert compiler.names == ["linear"]


def test_infinities_and_nans_stay_in_their_rows_and_columns(compiler, noise):
    x, weight = noise(3, 40), noise(11, 40)
    x[2, 0], weight[10, 0] = torch.nan, torch.inf
    found, expected = compiler(lambda x, weight: (x @ weight.T).relu())(x, weight), (x @ weight.T).relu()
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert compiler.names == ["linear"]
