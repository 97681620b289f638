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
from infinirt_nvidia.inductor.kernel import Kernel, Layout, Target, as_type, prefetches, traced
from infinirt_nvidia.inductor.operations import HALVES, Node, aten, reached, tensor_of, users_of
from infinirt_nvidia.inductor.products import Ending, Part, Product, parts_of, product_at
from infinirt_nvidia.inductor.timing import Choose, Way

_THREADS, _SLOT_BYTES = 256, 4096
_MOST_PARTS = 16
# The packs of input that a thread has room for: all at once, in each of two sweeps, and as floats for a norm.
_MOST_PACKS, _MOST_SWEPT_PACKS, _MOST_NORMALISED_PACKS = 12, 8, 8
# The tiles of sums that a thread holds, in a block's only pass and in each of several.
_MOST_SUMS, _MOST_SUMS_IN_TURN = 12, 4
# On Hopper, two blocks of so many slots fit on a multiprocessor beside one of attention. Every kernel asks
# for the same, so that each takes the place of the one two before it.
_SLOTS = 24


class _Tiling(NamedTuple):
    """A block takes `groups` of eight rows, and a `share` of tiles of eight columns, `tiles` at a time."""

    groups: int
    share: int
    tiles: int
    sweep: int


@dataclass
class _Launch:
    """Parts with one input, which `region` computes. If it `keeps_input`, it stores that for other users."""

    product: Product
    parts: list[Part]
    region: set[Node]
    keeps_input: bool

    @property
    def has_norm(self) -> bool:
        return any(map(operations.is_row_mean, self.region))


def fuse_linear_layers(graph: Any, target: Target, choose: Choose) -> None:
    """Replace linear layers by fused launches. Each changes later inputs, so products are found afresh."""
    pending = dict.fromkeys(node for node in graph.nodes if product_at(node))
    while pending:
        first = product_at(start := next(iter(pending)))
        if first is not None:
            readers = operations.readers_of(first.source[0])
            group = [
                each
                for node in pending
                if node in readers and (each := product_at(node)) and each.kind == first.kind
            ]
            parts = parts_of(group[:_MOST_PARTS])
            parts = [each for each in parts if len(each.matrices) == len(parts[0].matrices)]
            for node in (node for part in parts for node in part.products):
                del pending[node]
            if parts:
                _fuse(_launches_for(first, parts), target, choose)
        pending.pop(start, None)


def _launches_for(product: Product, parts: list[Part]) -> list[_Launch]:
    """The launch that leaves its input to Inductor, and before it any that computes a norm."""
    (source, index), (rows, depth) = product.source, tensor_of(product.input).shape
    products = [node for part in parts for node in part.products]
    plain = _Launch(product, parts, operations.views_before(product.input), False)
    if not (operations.is_cheap(source) and tensor_of(source).dtype in HALVES):
        return [plain]
    is_shared = not operations.readers_of(source) <= set(products)
    fused = _Launch(product, parts, operations.region_before([source]) | {source}, is_shared)
    is_whole = flattened(index, tensor_of(source).shape) == Index.variable(
        "row(i)", rows
    ) * depth + column_of(depth)
    can_keep = is_whole and tensor_of(source).numel() == rows * depth and tensor_of(source).is_contiguous()
    is_read_by_ending = not reached([source], users_of).isdisjoint(
        each for part in parts for each in part.operands
    )
    return (
        [fused, plain]
        if fused.has_norm and not is_read_by_ending and (can_keep or not is_shared)
        else [plain]
    )


def _fuse(launches: Sequence[_Launch], target: Target, choose: Choose) -> None:
    anchor, parts, has_norm = launches[0].product.node, launches[0].parts, launches[0].has_norm
    made = [
        (launch, *_generate(launch, each, target)) for launch in launches for each in _tilings(launch, target)
    ]
    if tensor_of(anchor).shape[0] <= 8:  # So few rows are always normalised sooner than a kernel starts.
        made = made[:1]
    ways = [Way(kernel, has_norm and not launch.has_norm) for launch, kernel, _ in made]
    has_ending = any(part.root not in part.products for part in parts)
    library = Way(made[-1][1], has_norm + has_ending, _library_call(made[-1][0], made[-1][2]))
    if (choice := choose(tensor_of(anchor).device, [*ways, library])) == len(ways):
        return
    launch, kernel, operands = made[choice]
    graph = anchor.graph
    roots = [part.root for part in launch.parts] + [launch.product.source[0]] * launch.keeps_input
    for root, result in zip(roots, kernel.insert(anchor, operands), strict=True):
        with graph.inserting_before(anchor):
            whole = traced(graph, aten.reshape.default, result, list(tensor_of(root).shape))
            root.replace_all_uses_with(as_type(graph, whole, tensor_of(root).dtype))
    operations.erase_unused(roots)


def _library_call(launch: _Launch, operands: list[Node]) -> Callable[[Sequence[Any]], object]:
    """cuBLAS's products, on the tensors of the launch's kernel."""
    (rows, depth), matrix = tensor_of(launch.product.input).shape, launch.product.matrix
    strides = (matrix.pitch, 1) if matrix.is_transposed else (1, matrix.pitch)
    weights = [
        (operands.index(each.node), each.start, part.width) for part in launch.parts for each in part.matrices
    ]

    def run(tensors: Sequence[Any]) -> None:
        given = tensors[0].new_empty((rows, depth))
        for number, start, width in weights:
            torch.mm(given, tensors[number].as_strided((depth, width), strides, start))

    return run


def _tilings(launch: _Launch, target: Target) -> Iterator[_Tiling]:
    """Yield, for each block height, the narrowest tiling that gives no multiprocessor two blocks."""
    rows, depth = tensor_of(launch.product.input).shape
    chunks, matrices = -(-depth // _THREADS), len(launch.parts[0].matrices)
    widths = [-(-part.width // 8) for part in launch.parts]
    for groups in (1, 2, 4):
        is_idle, is_too_many = (
            4 * groups >= rows and groups > 1,
            launch.has_norm and groups * chunks > _MOST_NORMALISED_PACKS,
        )
        if is_idle or is_too_many:
            return
        most = max(target.multiprocessors // -(-rows // (8 * groups)), len(widths))
        share = next(
            each
            for each in count(-(-sum(widths) // most))
            if sum(-(-width // each) for width in widths) <= most
        )
        sums = matrices * -(-groups // 2)
        tiles = share if share * sums <= _MOST_SUMS else max(_MOST_SUMS_IN_TURN // sums, 1)
        sweeps = 1 if groups * chunks <= _MOST_PACKS else -(-chunks // (_MOST_SWEPT_PACKS // groups))
        yield _Tiling(groups, share, tiles, -(-chunks // sweeps))


def _generate(launch: _Launch, tiling: _Tiling, target: Target) -> tuple[Kernel, list[Node]]:
    given, matrix, parts = tensor_of(launch.product.input), launch.product.matrix, launch.parts
    (rows, depth), operands = given.shape, Operands()
    for part in parts:
        for each in part.matrices:
            operands.name_of(each.node)
    weights = len(operands.nodes)
    beginning = Expression(operands, launch.region, depth)
    code: dict[str, Any] = defaultdict(str, INPUT=beginning.code(beginning.value(*launch.product.source)))
    starts = [0, *accumulate(-(-part.width // (8 * tiling.share)) for part in parts)]
    results = []
    for number, part in enumerate(parts):
        ending, columns = Ending(operands, part, number), 8 * tiling.share
        addresses = ", ".join(f"{operands.name_of(each.node)} + {each.start}LL" for each in ending.matrices)
        first = f"int(block - {starts[number]}) * {columns}"
        code["CHOOSE_PART"] += f"if (block >= {starts[number]}) " * bool(number)
        code["CHOOSE_PART"] += (
            f"part = {{{number}, {first}, min({first} + {columns}, {part.width}), {{{addresses}}}}}; "
        )
        code["ENDING_LOADS"] += " ".join([*ending.loads, ""])
        store = f"finish(result{number}, {part.width}, result);"
        code["ENDINGS"] += f"if (part.number == {number}) {{ {ending.code(ending.result, False)} {store} }} "
        dtype = given.dtype if operations.stored_type(part.root) == given.dtype else torch.float32
        results.append(Layout((rows, part.width), (part.width, 1), str(dtype).removeprefix("torch.")))
    if launch.keeps_input:
        code["KEPT_INPUT"] = f"result{len(results)}"
        results.append(Layout((rows, depth), (depth, 1), "float32"))
    packs = tiling.groups * tiling.sweep * (1 if tiling.sweep * _THREADS >= depth else 2)
    sums = tiling.tiles * len(parts[0].matrices) * -(-tiling.groups // 2)
    macros = {
        "HALF": HALVES[given.dtype], "ROWS": rows, "DEPTH": depth, "PITCH": matrix.pitch,
        "IS_TRANSPOSED": int(matrix.is_transposed), "MATRICES": len(parts[0].matrices),
        "GROUPS": tiling.groups, "TILES": tiling.tiles, "PASSES": -(-tiling.share // tiling.tiles),
        "SWEEP": tiling.sweep, "SUMS": operands.sums, "PREFETCHES": prefetches(operands.nodes, weights),
        "RESIDENT_BLOCKS": 3 if max(12 * packs * launch.has_norm, 4 * (packs + sums)) <= 52 else 2,
        "COLUMN_BLOCKS": starts[-1], "SLOTS": _SLOTS,
    }  # fmt: skip
    blocks, layouts = (
        max(starts[-1] * -(-rows // (8 * tiling.groups)), target.multiprocessors),
        list(map(Layout.as_operand, operands.nodes)),
    )
    return Kernel(
        "linear", macros | code, blocks, _THREADS, _SLOTS * _SLOT_BYTES, layouts, [], results
    ), operands.nodes
