"""Replaces linear layers by launches of `kernels/linear.cu`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any, NamedTuple

import torch

from infinirt_nvidia.inductor import operations
from infinirt_nvidia.inductor.expressions import Expression, Operands, column_of
from infinirt_nvidia.inductor.indices import Index, flattened
from infinirt_nvidia.inductor.kernel import Kernel, Layout, Target, prefetches, traced
from infinirt_nvidia.inductor.operations import CAST, HALVES, Node, aten, reached, tensor_of, users_of
from infinirt_nvidia.inductor.products import Ending, Part, Product, is_widened, parts_of, product_at

Choose = Callable[[Any, Sequence[Kernel], Callable[[Sequence[Any]], object]], "Kernel | None"]

_THREADS, _SLOT_BYTES = 256, 4096
_MOST_PARTS = 16
# The packs of input that a thread has room for: as they were loaded, and as floats while it normalises them.
_MOST_PACKS, _MOST_NORMALISED_PACKS = 12, 8
# The tiles of sums that a thread holds, in a block's only pass and in each of several.
_MOST_SUMS, _MOST_SUMS_IN_TURN = 12, 4
TUNING = {"SLOTS": 24, "IN_FLIGHT": 8, "BEYOND": 0, "COPY_HINT": '""'}


class _Tiling(NamedTuple):
    """A block takes eight rows for each of its `groups`, and eight columns for each of its `share` of tiles."""

    groups: int
    share: int
    tiles: int
    sweep: int


@dataclass
class _Launch:
    """Parts with one input. It computes `region` of that, and if `keeps_input`, stores it for its other users."""

    product: Product
    parts: list[Part]
    region: set[Node]
    keeps_input: bool

    @property
    def has_norm(self) -> bool:
        return any(map(operations.is_row_mean, self.region))


def fuse_linear_layers(graph: Any, target: Target, choose: Choose) -> None:
    """Each launch changes the input of later ones, so their products are found afresh."""
    pending = dict.fromkeys(node for node in graph.nodes if product_at(node))
    while pending:
        first = product_at(start := next(iter(pending)))
        if first is not None:
            readers = reached([first.source[0]], lambda node: node.users if node is first.source[0] or operations.is_view(node) else ())
            group = [each for node in pending if node in readers and (each := product_at(node)) and each.kind == first.kind]
            parts = parts_of(group[:_MOST_PARTS])
            parts = [each for each in parts if each.matrices == parts[0].matrices]
            for node in (node for part in parts for node in part.products):
                del pending[node]
            if parts:
                _fuse(_launch_for(first, parts), target, choose)
        pending.pop(start, None)


def _launch_for(product: Product, parts: list[Part]) -> _Launch:
    """A norm is fused if a thread can hold its share of a row. Any other work is left to Inductor."""
    (source, index), (rows, depth) = product.source, tensor_of(product.input).shape
    products = [node for part in parts for node in part.products]
    views = operations.region_before([product.input], lambda node: False) | {product.input}
    plain = _Launch(product, parts, set(filter(operations.is_free, views)), False)
    if -(-depth // _THREADS) > _MOST_NORMALISED_PACKS or not (operations.is_cheap(source) and tensor_of(source).dtype in HALVES):
        return plain
    users = reached([source], lambda node: node.users if node is source or operations.is_view(node) else ()) - {source}
    is_shared = any(not operations.is_view(each) and each not in products for each in users)
    fused = _Launch(product, parts, operations.region_before([source]) | {source}, is_shared)
    is_whole = flattened(index, tensor_of(source).shape) == Index.variable("row(i)", rows) * depth + column_of(depth)
    can_keep = is_whole and tensor_of(source).numel() == rows * depth and tensor_of(source).is_contiguous()
    is_read_by_ending = not reached([source], users_of).isdisjoint(each for part in parts for each in part.operands)
    return fused if fused.has_norm and not is_read_by_ending and (can_keep or not is_shared) else plain


def _fuse(launch: _Launch, target: Target, choose: Choose) -> None:
    generated = [_generate(launch, each, target) for each in _tilings(launch, target)]
    operands, anchor = generated[0][1], launch.product.node
    if (kernel := choose(tensor_of(anchor).device, [each for each, _ in generated], _library_way(launch))) is None:
        return
    graph = anchor.graph
    roots = [part.root for part in launch.parts] + [launch.product.source[0]] * launch.keeps_input
    for root, result in zip(roots, kernel.insert(anchor, operands), strict=True):
        with graph.inserting_before(anchor):
            whole = traced(graph, aten.reshape.default, result, list(tensor_of(root).shape))
            if tensor_of(whole).dtype != tensor_of(root).dtype:
                whole = traced(graph, CAST, whole, tensor_of(root).dtype)
        root.replace_all_uses_with(whole)
    operations.erase_unused(roots)


def _library_way(launch: _Launch) -> Callable[[Sequence[Any]], object]:
    """cuBLAS's products, and a small kernel for a norm and for an ending, as Inductor would have."""
    given, matrix = tensor_of(launch.product.input), launch.product.matrix
    rows, depth = given.shape
    strides = (matrix.pitch, 1) if matrix.is_transposed else (1, matrix.pitch)
    operands = Operands()
    weights = [(operands.name_of(each.node), each.start, part.width) for part in launch.parts for each in Ending(Operands(), part, 0).matrices]
    has_ending = any(part.root not in part.products for part in launch.parts)
    inputs: list[Any] = []

    def run(tensors: Sequence[Any]) -> None:
        inputs[:] = inputs or [tensors[0].new_ones((rows, depth))]
        if launch.has_norm:
            inputs[0].neg_()
        for name, start, width in weights:
            result = inputs[0] @ tensors[int(name.removeprefix("operand"))].as_strided((depth, width), strides, start)
        if has_ending:
            result.neg_()

    return run


def _tilings(launch: _Launch, target: Target) -> Iterator[_Tiling]:
    """For each height of block, the narrowest with which no multiprocessor has two."""
    rows, depth = tensor_of(launch.product.input).shape
    chunks, matrices = -(-depth // _THREADS), launch.parts[0].matrices
    widths = [-(-part.width // 8) for part in launch.parts]
    for groups in (1, 2, 4):
        is_idle, is_too_many = 4 * groups >= rows and groups > 1, launch.has_norm and groups * chunks > _MOST_NORMALISED_PACKS
        if is_idle or is_too_many:
            return
        most = max(target.multiprocessors // -(-rows // (8 * groups)), len(widths))
        share = next(each for each in count(-(-sum(widths) // most)) if sum(-(-width // each) for width in widths) <= most)
        sums = matrices * -(-groups // 2)
        tiles = share if share * sums <= _MOST_SUMS else max(_MOST_SUMS_IN_TURN // sums, 1)
        sweeps = -(-chunks // (_MOST_PACKS // groups))
        yield _Tiling(groups, share, tiles, -(-chunks // sweeps))


def _generate(launch: _Launch, tiling: _Tiling, target: Target) -> tuple[Kernel, list[Node]]:
    given, matrix, parts = tensor_of(launch.product.input), launch.product.matrix, launch.parts
    (rows, depth), operands = given.shape, Operands()
    for part in parts:
        for each in Ending(Operands(), part, 0).matrices:
            operands.name_of(each.node)
    weights = len(operands.nodes)
    beginning = Expression(operands, launch.region, depth)
    code: dict[str, Any] = defaultdict(str, INPUT=beginning.code(beginning.value(*launch.product.source)))
    starts = [0, *accumulate(-(-part.width // (8 * tiling.share)) for part in parts)]
    results = []
    for number, part in enumerate(parts):
        ending, columns = Ending(operands, part, number), 8 * tiling.share
        addresses = ", ".join(f"{operands.name_of(each.node)} + {each.start}LL" for each in ending.matrices)
        first = f"int(blockIdx.x - {starts[number]}) * {columns}"
        code["CHOOSE_PART"] += f"if (blockIdx.x >= {starts[number]}) " * bool(number)
        code["CHOOSE_PART"] += f"part = {{{number}, {first}, min({first} + {columns}, {part.width}), {{{addresses}}}}}; "
        code["ENDING_LOADS"] += " ".join([*ending.loads, ""])
        store = f"EACH(1) if (finishes({number}, i)) store(result{number}[row(i) * {part.width} + column(i)], result[i]);"
        code["ENDINGS"] += f"if (part.number == {number}) {{ {ending.code(ending.result, False)} {store} }} "
        dtype = given.dtype if tensor_of(part.root).dtype == given.dtype and not is_widened(part.root) else torch.float32
        results.append(Layout((rows, part.width), (part.width, 1), str(dtype).removeprefix("torch.")))
    if launch.keeps_input:
        code["KEPT_INPUT"] = f"result{len(results)}"
        results.append(Layout((rows, depth), (depth, 1), "float32"))
    packs, sums = tiling.groups * tiling.sweep, tiling.tiles * parts[0].matrices * -(-tiling.groups // 2)
    macros = {
        "HALF": HALVES[given.dtype], "ROWS": rows, "DEPTH": depth, "PITCH": matrix.pitch,
        "IS_TRANSPOSED": int(matrix.is_transposed), "MATRICES": parts[0].matrices, "GROUPS": tiling.groups,
        "TILES": tiling.tiles, "PASSES": -(-tiling.share // tiling.tiles), "SWEEP": tiling.sweep,
        "SUMS": operands.sums, "PREFETCHES": prefetches(operands.nodes, weights),
        "RESIDENT_BLOCKS": 3 if max(12 * packs * launch.has_norm, 4 * (packs + sums)) <= 52 else 2,
        **TUNING,
    }  # fmt: skip
    grid, layouts = (starts[-1], -(-rows // (8 * tiling.groups))), [Layout.of(tensor_of(each)) for each in operands.nodes]
    return Kernel("linear", macros | code, grid, _THREADS, macros["SLOTS"] * _SLOT_BYTES, layouts, [], results), operands.nodes
